"""The built-in sampler: continuous batching on a transformers model, in a process of its own."""
