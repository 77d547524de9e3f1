"""The paper's benchmarks: their data, prompts, official rules and scores."""
