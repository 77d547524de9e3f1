"""How many bytes a sampler needs on each of its GPUs."""

import math
import re

from engine.config import Config
from engine.messages import SamplerBudget
from engine.model.memory import model_bytes, snapshot_bytes
from engine.model.shape import Shape

BUCKET_BYTES = 512 << 20  # of a broadcast, unless one tensor is larger
PAGE_TOKENS = 64  # in a page of the built-in sampler's cache
MOST_READERS = 16  # samples that share one copy of a prompt there
STATE_SLOTS = 5  # copies of a running sample's linear-attention state, that SGLang may need
_FP32 = 4
_MEETING_BYTES = 24  # of indices and weights, for each query head and each page that it may read
_CPU_CACHE_GB = 4.0
_CPU_RUNNING = 128
_CPU_PREFILL_TOKENS = 512  # More would only push activations out of a CPU's cache.
_FP8_CACHE = re.compile(r"--kv-cache-dtype[= ]fp8")

# SGLang's own allowances: for attention's workspace and the graphs of prefills, and for a graph's row.
_WORKSPACE_BYTES = 1 << 30
_GRAPH_ROW_BYTES = 2 << 20
_MOST_RUNNING = 2048
_LEAST_RUNNING = 8
_DECENT_RUNNING = 64
_SAMPLE_TOKENS = 1500  # of cache, that a running sample holds on average at the paper's lengths


class SamplerMemory:
    """The arithmetic for one of a run's `samplers`. Every figure is for one GPU."""

    def __init__(self, config: Config, shape: Shape, samplers: int) -> None:
        play = config.selfplay
        self.samplers = samplers
        self._config = config
        self._shape = shape
        self._width = config.sampler.tensor_parallel or 1
        self._builtin = config.sampler.backend == "builtin"
        open_samples = (config.max_lag + 1) * len(play.kinds) * play.batch_size * play.probes
        self._most_running = min(_MOST_RUNNING, max(_DECENT_RUNNING, open_samples // samplers))
        self._token_bytes = token_bytes(shape, config, self._width) / self._width
        if self._builtin:
            # A prompt and each of its samples may end in a page that is nearly empty.
            self._least_tokens = play.longest + (MOST_READERS + 2) * PAGE_TOKENS
            self._token_bytes += _paged_attention_bytes(shape, config)
            self._most_running = config.sampler.max_running or self._most_running
        else:
            self._least_tokens = play.longest + _LEAST_RUNNING  # SGLang keeps a few slots for itself.

    def least(self, prefill_tokens: int) -> float:
        """The bytes with which the longest sample can still finish."""
        return self._total(self._least_tokens, _LEAST_RUNNING, prefill_tokens)

    def decent(self, prefill_tokens: int) -> float:
        """The bytes below which the cache matters more than the size of any pass."""
        return self._for_samples(_DECENT_RUNNING, prefill_tokens)

    def ample(self, prefill_tokens: int) -> float:
        """The bytes past which more would gain little: a whole step's samples can then run together."""
        play = self._config.selfplay
        step_samples = len(play.kinds) * play.batch_size * play.probes // self.samplers
        return self._for_samples(min(self._most_running, max(_DECENT_RUNNING, step_samples)), prefill_tokens)

    def budget(self, room: float, prefill_tokens: int) -> SamplerBudget:
        """Divides `room` bytes between the cache and the samples that it can feed."""
        longest = self._config.selfplay.longest
        spare = room - self._total(0, 0, prefill_tokens)
        sample_bytes = self._row_bytes() + min(longest, _SAMPLE_TOKENS) * self._token_bytes
        beside_least_cache = (spare - self._least_tokens * self._token_bytes) / self._row_bytes()
        running = min(self._most_running, spare / sample_bytes, beside_least_cache)
        unit = 1 if self._builtin else _LEAST_RUNNING  # SGLang's graphs come in steps.
        running = max(_LEAST_RUNNING, unit * int(running / unit))

        tokens = (spare - running * self._row_bytes()) / self._token_bytes
        tokens = min(tokens, max(self._most_running * longest, self._shape.context))  # More would stay empty.
        if self._builtin:
            running = min(running, self._most_running)
            if self._config.sampler.cache_gb:
                tokens = min(tokens, cpu_budget(self._config, self._shape).cache_tokens)
        tokens = max(0, int(tokens))
        limit = self._total(max(tokens, self._least_tokens), running, prefill_tokens)
        return SamplerBudget(limit, tokens, running, prefill_tokens)

    def parts(self, budget: SamplerBudget) -> dict[str, float]:
        tokens = max(budget.cache_tokens, self._least_tokens)
        return self._parts(tokens, budget.max_running, budget.prefill_tokens)

    def _for_samples(self, running: int, prefill_tokens: int) -> float:
        tokens = running * min(self._config.selfplay.longest, _SAMPLE_TOKENS)
        return self._total(max(tokens, self._least_tokens), running, prefill_tokens)

    def _total(self, cache_tokens: float, running: int, prefill_tokens: int) -> float:
        return sum(self._parts(cache_tokens, running, prefill_tokens).values())

    def _parts(self, cache_tokens: float, running: int, prefill_tokens: int) -> dict[str, float]:
        config = self._config
        shape = self._shape
        weights = model_bytes(shape, config) / self._width
        if config.learner.lora_rank:
            weights += adapter_slots(config) * snapshot_bytes(shape, config)
        activations = config.value_bytes * (6 * shape.hidden + 3 * shape.mlp / self._width)
        if self._builtin:
            prefill_tokens += config.selfplay.longest  # It takes in the whole of a sample that was set aside.
        else:
            activations *= 2  # SGLang's graphs keep activations of their own.
        return {
            "weights": weights,
            "cache": cache_tokens * self._token_bytes,
            "decoding": running * self._row_bytes(),
            "prefill": _WORKSPACE_BYTES + prefill_tokens * activations + self._scores_bytes(),
            "sync": self._sync_bytes(),
        }

    def _scores_bytes(self) -> float:
        """The scores of the longest prefill, if the model has no fused kernel for them."""
        measured = self._shape.activations
        if not self._builtin or not measured:
            return 0
        return self._config.value_bytes * measured.pair * self._config.selfplay.longest**2

    def _row_bytes(self) -> float:
        """What a running sample takes beside its cache: logits, probabilities and logprobs, and more."""
        distributions = 3 * _FP32 * self._shape.vocabulary
        state = _FP32 * self._shape.state_values / self._width
        if self._builtin:
            pages = math.ceil(self._config.selfplay.longest / PAGE_TOKENS)
            meetings = _MEETING_BYTES * self._shape.heads * pages
            return distributions + meetings + 2 * state  # The state is copied as samples end.
        cache_index = 4 * self._shape.context
        return distributions + cache_index + _GRAPH_ROW_BYTES + STATE_SLOTS * state

    def _sync_bytes(self) -> float:
        """What SGLang holds beside its weights while it replaces them."""
        if self._builtin or self._config.learner.lora_rank:
            return 0
        if self._config.sampler.sync == "broadcast":
            return bucket_bytes(self._shape, self._config)
        return self._config.value_bytes * self._shape.head_parameters / self._width


def token_bytes(shape: Shape, config: Config, width: int) -> float:
    """One token's keys and values, on all the GPUs of an SGLang server together."""
    value_bytes = 1 if _FP8_CACHE.search(" ".join(config.sampler.flags)) else config.value_bytes
    key_head_copies = max(1, width / shape.key_heads)  # Spare GPUs hold copies of a key head.
    return value_bytes * shape.cached_values * key_head_copies


def adapter_slots(config: Config) -> int:
    """One for each version that open steps may use, and one for the base, which health checks use."""
    return config.max_lag + 2


def bucket_bytes(shape: Shape, config: Config) -> int:
    """The largest broadcast."""
    return max(BUCKET_BYTES, config.value_bytes * shape.head_parameters)


def cpu_budget(config: Config, shape: Shape) -> SamplerBudget:
    settings = config.sampler
    if settings.backend == "sglang":
        tokens = max(16384, 2 * config.selfplay.longest)
        return SamplerBudget(math.inf, tokens, max_running=64, prefill_tokens=4096)
    tokens = int((settings.cache_gb or _CPU_CACHE_GB) * 1e9 / token_bytes(shape, config, width=1))
    return SamplerBudget(math.inf, tokens, settings.max_running or _CPU_RUNNING, _CPU_PREFILL_TOKENS)


def _paged_attention_bytes(shape: Shape, config: Config) -> float:
    """What the built-in sampler's attention holds for each cached token, if all are read by the most."""
    readers = min(MOST_READERS, max(config.selfplay.probes, config.evaluation.samples))
    scores = 2 * _FP32
    outputs = (_FP32 * shape.head_size + _MEETING_BYTES) / PAGE_TOKENS
    return readers * shape.heads * (scores + outputs)
