"""Holds the samplers and the learner to one policy.

A trained token's logprob may differ from the learner's just because the token is old. The fresh mismatch
compares logprobs of one and the same version, so that only arithmetic, or a fault, is left in it.
"""

from engine.config import Config, Precision
from engine.errors import Mismatch
from engine.model.tokenizer import Tokenizer

# The learner scores this text with every version that it publishes, and so does each sampler that loads it.
_CHECK_TEXT = """\
def f(words):
    seen = {}
    for word in words:
        seen[word] = seen.get(word, 0) + 1
    return seen

assert f(['a', 'b', 'a']) == {'a': 2, 'b': 1}
"""
_MOST_CHECK_TOKENS = 64
# Well above what arithmetic leaves, in nats. docs/precision.md has the measurements.
_LIMITS: dict[Precision, float] = {"float32": 0.005, "bfloat16": 0.2}


def check_tokens(tokenizer: Tokenizer, config: Config) -> list[int]:
    return tokenizer.encode_now(_CHECK_TEXT)[: min(_MOST_CHECK_TOKENS, config.selfplay.longest)]


def require_agreement(config: Config, version: int, fresh_mismatch: float) -> None:
    """Raises if a sampler and the learner disagree on a version by more than arithmetic explains."""
    limit = config.learner.max_mismatch or _LIMITS[config.dtype]
    if not fresh_mismatch <= limit:  # NaN too
        raise Mismatch(
            f"On version {version} a sampler's logprobs differ from the learner's by {fresh_mismatch:.3g} a "
            f"token, and learner.max_mismatch allows {limit:g}. Both must compute the same model, in "
            f"{config.dtype}: check that no server has another dtype or is quantized."
        )
