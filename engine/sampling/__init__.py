"""Samplers: token ids in, token ids out."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from engine.messages import Completion, Request, Weights


class Sampler(Protocol):
    """What the engine asks of SGLang's fleet and of the built-in sampler alike."""

    async def sample(self, request: Request) -> list[Completion]:
        """The request's `n` samples, by index. A fault is retried or raised, never returned as a sample."""

    async def load(self, weights: Weights) -> float:
        """Changes the weights. No request that is made after its return gets a token of an older version.

        Returns the mismatch on the version's check text, or 0 if it has none.
        """

    def paused(self) -> AbstractAsyncContextManager[None]:
        """Inside, nothing is decoded. Requests keep their place and their cache, and a `load` may wait."""
