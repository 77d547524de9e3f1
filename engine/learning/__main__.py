"""Starts a learner rank."""

from engine.node.link import run_child

run_child("engine.learning.rank")
