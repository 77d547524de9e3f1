"""What a run shows of itself: summaries, flags, metrics, logs, the terminal view and the report."""
