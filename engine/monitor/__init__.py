"""What a run shows of itself: step summaries, logs and the terminal view."""
