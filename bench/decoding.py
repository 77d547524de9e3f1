"""Drives the built-in sampler in this process."""

from collections.abc import Sequence

from engine.messages import Completion, Request
from engine.sampling.builtin.decoder import Decoder


def complete(
    decoder: Decoder, prompts: Sequence[Sequence[int]], *, samples: int, limit: int, first_seed: int = 0
) -> list[list[Completion]]:
    """The samples of each prompt, which are all asked for at once."""
    for ticket, prompt in enumerate(prompts):
        decoder.submit(ticket, Request(prompt=prompt, n=samples, max_tokens=limit, seed=first_seed + ticket))
    replies: dict[int, list[Completion]] = {}
    while not decoder.idle:
        replies.update(decoder.advance())
    return [replies[ticket] for ticket in range(len(prompts))]


def sampled_tokens(decoder: Decoder, prompts: Sequence[Sequence[int]], *, samples: int, limit: int) -> int:
    """As `complete`, but it only counts the tokens."""
    replies = complete(decoder, prompts, samples=samples, limit=limit)
    return sum(len(completion.tokens) for completions in replies for completion in completions)
