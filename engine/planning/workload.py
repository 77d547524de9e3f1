"""The lengths of a simulated run's prompts and samples."""

import math
from collections.abc import Sequence
from random import Random

from msgspec import Struct

# Mean tokens of a prompt and of a response. A kind that is not here counts as deduction.
_LENGTHS = {
    "deduction/propose": (2000, 1000),
    "abduction/propose": (2000, 1000),
    "induction/propose": (500, 1000),
    "deduction/solve": (400, 700),
    "abduction/solve": (400, 1800),
    "induction/solve": (600, 1000),
}


class Workload(Struct):
    """Lengths by batch, and the share of proposals that are valid by kind. What is missing has a default."""

    prompts: dict[str, float] = {}
    responses: dict[str, Sequence[int]] = {}
    valid: dict[str, float] = {}

    def prompt(self, batch: str) -> int:
        return round(self.prompts.get(batch) or _default(batch)[0])

    def response(self, batch: str, rng: Random) -> int:
        """A past length, or else a log-normal one with a sigma of 1."""
        if seen := self.responses.get(batch):
            return rng.choice(seen)
        return math.ceil(rng.lognormvariate(math.log(_default(batch)[1]) - 0.5, 1))


def _default(batch: str) -> tuple[int, int]:
    return _LENGTHS.get(batch) or _LENGTHS[f"deduction/{batch.rpartition('/')[2]}"]
