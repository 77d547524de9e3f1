"""The makers' figures for common GPUs."""

import re

from msgspec import Struct

# Bytes a second that a collective moves between two GPUs. These are assumed, and well under the datasheets'.
_NVLINK = 200e9
_PCIE = 20e9


class Card(Struct, frozen=True):
    """A GPU's datasheet: memory in bytes, dense bf16 FLOP/s, and memory bandwidth in bytes a second."""

    memory: float
    flops: float
    bandwidth: float
    link: float = _PCIE
    has_bfloat16: bool = True  # Without it, `flops` is for fp32.


# A name is matched against these in order.
CARDS = {
    "B200": Card(180e9, 2250e12, 7.7e12, _NVLINK),
    "H200": Card(141e9, 989e12, 4.8e12, _NVLINK),
    "H100 NVL": Card(94e9, 835e12, 3.9e12),
    "H100 PCIe": Card(80e9, 756e12, 2.0e12),
    "H100": Card(80e9, 989e12, 3.35e12, _NVLINK),
    "A100 40GB": Card(40e9, 312e12, 1.555e12, _NVLINK),
    "A100": Card(80e9, 312e12, 2.04e12, _NVLINK),
    "A800": Card(80e9, 312e12, 2.04e12, _NVLINK),
    "L40S": Card(48e9, 362e12, 864e9),
    "L4": Card(24e9, 121e12, 300e9),
    "A10G": Card(24e9, 70e12, 600e9),
    "A10": Card(24e9, 125e12, 600e9),
    "RTX A6000": Card(48e9, 155e12, 768e9),
    "RTX 5090": Card(32e9, 210e12, 1.792e12),
    "RTX 4090": Card(24e9, 165e12, 1.008e12),
    "RTX 3090": Card(24e9, 71e12, 936e9),
    "T4": Card(16e9, 8.1e12, 320e9, has_bfloat16=False),
}
STAND_IN = "A100"  # whose speeds are taken for a card that is not listed


def card_name(name: str) -> str | None:
    """The key in `CARDS` for what a user or NVML calls a GPU, such as 4090 or NVIDIA A100-SXM4-40GB."""
    return next((known for known in CARDS if _words(known) <= _words(name)), None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", name.upper().replace("RTX", " ")))
