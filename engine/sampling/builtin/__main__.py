"""Starts the built-in sampler's process."""

from engine.node.link import run_child

run_child("engine.sampling.builtin.process")
