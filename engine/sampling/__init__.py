"""Samplers: token ids in, token ids out."""

from typing import Protocol

from engine.messages import Completion, Request, Weights


class Sampler(Protocol):
    async def sample(self, request: Request) -> list[Completion]:
        """The request's `n` samples, by index. A fault is retried or raised, never returned as a sample."""

    async def load(self, weights: Weights) -> None:
        """Changes the weights under running requests. From its return on, no token is of an older version."""
