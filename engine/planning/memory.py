"""How many bytes a learner rank and a run directory need. docs/scale.md works through the paper's models."""

from engine.config import Learner
from engine.shape import Shape

USABLE = 0.9  # of a GPU; the rest is for the CUDA context, NCCL's buffers and fragmentation
_LOGIT_BYTES = 14 * 2**28  # one chunk: logits and their gradient in bf16, and up to three copies in fp32


def rank_bytes(shape: Shape, settings: Learner, ranks: int, longest: int = 0) -> dict[str, float]:
    """The peak on one GPU, by part, with weights gathered a layer at a time."""
    tokens = max(settings.micro_batch_tokens, longest)
    ends = shape.parameters - shape.layers * shape.layer_parameters  # the embedding and the head
    layer_activations = 2 * tokens * (12 * shape.hidden + 4 * shape.mlp)
    kept = 2 * tokens * shape.hidden if settings.recompute else layer_activations
    return {
        # fp32 weight, gradient and two moments; and with the KL tether, the starting model in bf16
        "shards": (18 if settings.kl_weight else 16) * shape.parameters / ranks,
        # the ends and the head's gradient in bf16; two layers, and one's gradient in bf16 and fp32
        "gathered": 2 * ends + 2 * shape.head_parameters + 10 * shape.layer_parameters,
        "activations": shape.layers * kept,
        # the loss, or one layer's backward pass
        "transient": max(6 * shape.head_parameters + _LOGIT_BYTES, 1.5 * layer_activations),
    }


def fits(shape: Shape, settings: Learner, ranks: int, longest: int, memory: float) -> bool:
    return sum(rank_bytes(shape, settings, ranks, longest).values()) <= USABLE * memory


def has_room(shape: Shape, settings: Learner, ranks: int, memory: float) -> bool:
    """Whether whole bf16 weights and fp32 gradients fit too, so that ranks need reduce only once a step."""
    return fits(shape, settings, ranks, 0, memory - 8 * shape.parameters / USABLE)


def checkpoint_bytes(shape: Shape) -> int:
    return 12 * shape.parameters


def snapshot_bytes(shape: Shape) -> int:
    return 2 * shape.parameters
