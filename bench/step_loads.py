"""The work of a step, as azr and TRL both get it."""

from random import Random
from typing import NamedTuple
from zlib import crc32

_WORDS = "the of and to in is that for it with as on this by from at or an be are".split()  # noqa: SIM905
_QUESTION = """\
<|im_start|>user
def f(x):
{body}    return x

What does f({argument}) return? Answer in a sentence or two.<|im_end|>
<|im_start|>assistant
"""


class StepLoad(NamedTuple):
    """What a side samples and trains on in one step."""

    prompts: list[str]
    samples: int  # of each prompt
    new_tokens: int  # in each sample or, if samples end by themselves, at most
    ends_by_itself: bool = False
    lora_rank: int = 0

    @property
    def size(self) -> int:
        return len(self.prompts) * self.samples


def words(seed: int, count: int) -> str:
    """A text with a token to a word."""
    return " ".join(Random(seed).choices(_WORDS, k=count))


def _question(lines: int) -> str:
    rng = Random(lines)
    body = "".join(f"    x = x {rng.choice('+-*')} {rng.randrange(2, 9)}\n" for _ in range(lines))
    return _QUESTION.format(body=body, argument=rng.randrange(9))


def _even(prompts: int, tokens: int) -> list[str]:
    return [words(seed, tokens) for seed in range(prompts)]


def reward(text: str) -> float:
    """A number that costs nothing to work out, and leaves no sample without an advantage."""
    return crc32(text.encode()) / 2**32


LOADS = {
    "trl": StepLoad(_even(4, 192), samples=8, new_tokens=32),
    "trl-unshared": StepLoad(_even(32, 192), samples=1, new_tokens=32),
    "trl-long": StepLoad(_even(2, 64), samples=4, new_tokens=256),
    "trl-ragged": StepLoad(
        list(map(_question, (2, 8, 16, 28))), samples=8, new_tokens=96, ends_by_itself=True
    ),
    "trl-lora": StepLoad(_even(4, 192), samples=8, new_tokens=32, lora_rank=16),
}
