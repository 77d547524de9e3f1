"""This machine: its GPUs, who gets which, and the child processes that run on them."""
