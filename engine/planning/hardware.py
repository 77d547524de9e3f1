"""The hardware that a plan is for: this node's, or what a user names."""

from collections.abc import Sequence

from msgspec.structs import replace

from engine.errors import AzrError, suggest
from engine.model.shape import Shape
from engine.node.cards import CARDS, STAND_IN, card_name
from engine.node.gpus import Gpu
from engine.planning.costs import CORE, Hardware
from sandbox import usable_cores

_USUAL_GPUS = 8
_USUAL_CARD = "H100"


def this_node(shape: Shape, gpus: Sequence[Gpu], memory: float) -> Hardware:
    """This node, with `memory` bytes to use on each of its GPUs."""
    if not gpus:
        return Hardware(shape=shape, card=CORE, gpus=0, cores=usable_cores(), learner_flops=CORE.flops)
    card = replace(gpus[-1].card or CARDS[STAND_IN], memory=memory)
    return replace(Hardware.by_datasheet(shape, card, len(gpus)), cores=usable_cores())


def named_node(
    shape: Shape, visible: Sequence[Gpu], count: int | None, name: str | None, memory_gb: float | None
) -> tuple[Hardware, str]:
    """GPUs as a user describes them, and that description. What they leave out is as on this node."""
    memory = memory_gb * 1e9 if memory_gb else None
    if name and not (card_name(name) or memory):
        raise AzrError(
            f"azr has no figures for the card {name}.{suggest(name, CARDS)} For another, give its --memory."
        )
    if not name and visible:
        name = visible[-1].name
        memory = memory or min(gpu.memory for gpu in visible)
    name = name or ("GPU" if memory else _USUAL_CARD)
    known = card_name(name)
    card = CARDS[known or STAND_IN]
    has_bfloat16 = all(gpu.has_bfloat16 for gpu in visible if gpu.name == name) and card.has_bfloat16
    card = replace(card, memory=memory or card.memory, has_bfloat16=has_bfloat16)
    count = count or len(visible) or _USUAL_GPUS
    description = f"{count} x {known or name} of {card.memory / 1e9:.3g} GB"
    if not known:
        description += f", taken to be as fast as an {STAND_IN}"
    return Hardware.by_datasheet(shape, card, count), description
