"""Samples that have yet to end, and the batch that runs some of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from torch import Tensor

from engine.messages import Completion, Request


@dataclass(eq=False)
class OpenRequest:
    ticket: int
    request: Request
    unfinished: int  # samples that have yet to end
    completions: list[Completion] = field(default_factory=list)


@dataclass(eq=False)
class OpenSample:
    """A sample that has yet to end. `tokens` is its completion's own list."""

    opened: OpenRequest
    index: int
    completion: Completion
    tokens: list[int]
    rng: Random

    @property
    def request(self) -> Request:
        return self.opened.request

    @property
    def seniority(self) -> tuple[int, int, int]:
        """The least goes first, and is the last to be set aside."""
        return self.request.step, self.opened.ticket, self.index

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def sequence(self) -> list[int]:
        return [*self.request.prompt, *self.tokens]


# Samples of one request that are equally long, and start or go on from one prefill.
Siblings = list[OpenSample]


class RunningBatch(Protocol):
    """The running samples with their cache, on one of the two paths. Logits come a row to a sample."""

    @property
    def samples(self) -> list[OpenSample]: ...

    def most_siblings(self, request: Request) -> int:
        """How many of a request's samples can start together."""

    def join(self, siblings: Siblings) -> bool:
        """Takes these in if they fit, as they do if none are running. A `prefill` must follow."""

    def prefill(self, joined: Sequence[Siblings]) -> Tensor: ...

    def make_room(self) -> list[Siblings]:
        """Stops and returns the youngest samples, until any others have room for one more token."""

    def decode(self) -> Tensor: ...

    def stop(self, samples: Sequence[OpenSample]) -> None: ...

    def logits(self, tokens: list[int]) -> Tensor:
        """The logits after each of these tokens, apart from the batch."""
