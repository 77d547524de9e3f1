"""What to tell a user whose run fits in no layout: the memory that it needs, and what would make it fit."""

import math
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from engine.config import Config
from engine.errors import AzrError
from engine.planning.costs import Hardware
from engine.planning.layouts import fitting_layouts, layouts

_LORA_RANK = 16
_TOKENS_STEP = 256  # Advice on lengths is in multiples of this.
_MOST_GPUS = 64


def nothing_fits(config: Config, hardware: Hardware) -> AzrError:
    needed = min(map(hardware.least_memory, layouts(config, hardware)))
    gpus = "one GPU" if hardware.gpus == 1 else f"each of {hardware.gpus} GPUs"
    problem = (
        f"This run needs {math.ceil(needed / 1e8) / 10:g} GB on {gpus}, "
        f"and has {math.floor(hardware.card.memory / 1e8) / 10:g}."
    )
    remedies = list(_remedies(config, hardware))
    if not remedies:
        return AzrError(f"{problem} Train a smaller model.")
    return AzrError(f"{problem} It fits with {', or with '.join(remedies)}.")


def _remedies(config: Config, hardware: Hardware) -> Iterator[str]:
    """Each change that is enough, with those first that least alter what is learned."""
    learner = config.learner
    recomputing = replace(config, learner=replace(learner, recompute=True))
    if _fits(recomputing, hardware):
        yield "learner.recompute = true"
    if _fits(unset := _with_layout_unset(config), hardware) and unset != config:
        yield "placement, learner.ranks and sampler.tensor_parallel left to azr"
    shorter = _shorter(config, hardware)
    if shorter:
        yield shorter
    if not learner.lora_rank and config.sampler.sync == "file":
        adapters = replace(config, learner=replace(learner, lora_rank=_LORA_RANK))
        if _fits(adapters, hardware):
            yield f"LoRA (learner.lora_rank = {_LORA_RANK})"
        elif not shorter and (both := _shorter(adapters, hardware)):
            yield f"LoRA (learner.lora_rank = {_LORA_RANK}) and {both}"
    for gpus in range(hardware.gpus + 1, _MOST_GPUS + 1):
        if _fits(unset, replace(hardware, gpus=gpus)):
            yield f"{gpus} GPUs"
            break


def _with_layout_unset(config: Config) -> Config:
    if config.learner.launcher:
        return config
    sampler = replace(config.sampler, tensor_parallel=None)
    return replace(config, placement="auto", sampler=sampler, learner=replace(config.learner, ranks=None))


def _shorter(config: Config, hardware: Hardware) -> str | None:
    """The longest responses that fit, and a pass that holds no more than the longest sample."""
    limit = config.selfplay.max_response_tokens
    for tokens in (limit, *range((limit - 1) // _TOKENS_STEP * _TOKENS_STEP, 0, -_TOKENS_STEP)):
        play = replace(config.selfplay, max_response_tokens=tokens)
        pass_tokens = min(config.learner.micro_batch_tokens, play.longest)
        learner = replace(config.learner, micro_batch_tokens=pass_tokens)
        if _fits(replace(config, selfplay=play, learner=learner), hardware):
            changes = [f"selfplay.max_response_tokens = {tokens}"] if tokens < limit else []
            if pass_tokens < config.learner.micro_batch_tokens:
                changes.append(f"learner.micro_batch_tokens = {pass_tokens}")
            return f"{'shorter responses' if tokens < limit else 'smaller passes'} ({' and '.join(changes)})"
    return None


def _fits(config: Config, hardware: Hardware) -> bool:
    with suppress(AzrError):  # The config allows no layout there.
        return bool(fitting_layouts(config, hardware))
    return False
