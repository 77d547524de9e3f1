"""How many bytes a learner rank and a run directory need. docs/scale.md works through the paper's models."""

from engine.config import Config
from engine.messages import RankBudget
from engine.model.shape import Shape

_FP32 = 4


def rank_bytes(shape: Shape, config: Config, ranks: int, budget: RankBudget) -> dict[str, float]:
    """The peak of a rank's tensors, by part, in a pass that holds the longest sample."""
    settings = config.learner
    value_bytes = config.value_bytes
    tokens = max(settings.micro_batch_tokens, config.selfplay.longest)
    trained = shape.trained_parameters(settings.lora_rank)
    ends = shape.parameters - shape.layers * shape.layer_parameters  # the embedding and the head
    layer_activations = value_bytes * tokens * (12 * shape.hidden + 4 * shape.mlp)
    kept = value_bytes * tokens * shape.hidden if settings.recompute else layer_activations

    # Each trained weight has a master, a gradient and two moments.
    shards = 4 * _FP32 * trained
    if settings.lora_rank or settings.kl_weight:
        shards += model_bytes(shape, config)  # the frozen base, or the KL penalty's starting model
    gathered = value_bytes * (ends + 2 * shape.layer_parameters)
    loss = 14 * budget.chunk_logits  # logits and their gradient in bf16, and up to three copies in fp32
    if not settings.lora_rank:
        gathered += value_bytes * shape.head_parameters  # the head's gradient
        gathered += (value_bytes + _FP32) * shape.layer_parameters  # one layer's, before and after widening
        loss += (value_bytes + _FP32) * shape.head_parameters
    elif ranks == 1:
        gathered = 0
    if budget.roomy:
        gathered += model_bytes(shape, config) + (value_bytes + _FP32) * trained
    return {
        "shards": shards / ranks,
        "gathered": gathered,
        "activations": shape.layers * kept,
        "transient": max(loss, 1.5 * layer_activations),  # the loss, or one layer's backward pass
    }


def model_bytes(shape: Shape, config: Config) -> int:
    """The whole model, in the policy's type."""
    return config.value_bytes * shape.parameters


def checkpoint_bytes(shape: Shape, config: Config) -> int:
    """Each trained weight's master and two moments."""
    return 3 * _FP32 * shape.trained_parameters(config.learner.lora_rank)


def snapshot_bytes(shape: Shape, config: Config) -> int:
    """One published version."""
    return config.value_bytes * shape.trained_parameters(config.learner.lora_rank)
