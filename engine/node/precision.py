"""What `precision = "auto"` chooses, found without importing torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from engine.config import Config, Precision
from engine.node.gpus import Gpu

_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
# With ONEDNN_MAX_CPU_ISA at one of these, torch's matrix products leave such instructions unused.
_CAPS_BELOW_BFLOAT16 = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"}


def settle_precision(config: Config, gpus: Sequence[Gpu]) -> Config:
    """The config, with `auto` replaced by its choice."""
    if config.precision != "auto":
        return config
    return replace(config, precision=fastest_precision(gpus))


def fastest_precision(gpus: Sequence[Gpu]) -> Precision:
    """bfloat16 where the GPUs, or else the CPU, have it. Emulated, it is far slower than float32."""
    native = all(gpu.has_bfloat16 for gpu in gpus) if gpus else _cpu_has_bfloat16()
    return "bfloat16" if native else "float32"


def _cpu_has_bfloat16() -> bool:
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _CAPS_BELOW_BFLOAT16:
        return False
    return not _BFLOAT16_CPU_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
