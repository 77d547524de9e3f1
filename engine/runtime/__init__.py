"""The wiring of a training run."""
