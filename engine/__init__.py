"""An asynchronous engine for Absolute Zero self-play."""
