"""One rank's part in training: fp32 master weights sharded by FSDP2, and compute in a narrower type."""

import math
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from engine.config import Learner
from engine.learning.loss import ClippedObjective, Objective, chunked_logprobs, chunked_loss
from engine.learning.packing import Pack, flops, pack, size, split
from engine.messages import Batch, Fit, Update
from engine.model import Model, hidden_states
from engine.planning.memory import has_room
from engine.shape import Shape

MASTER = "/master"  # ends a weight's key in a checkpoint


class _Policy(nn.Module):
    """The root of the sharded model, so that the head's weights are gathered while the loss uses them."""

    def __init__(self, model: Model, temperature: float) -> None:
        super().__init__()
        self.model, self._temperature = model, temperature

    def forward(self, pack: Pack, objective: Objective | None = None) -> Tensor:
        """The loss or, with no objective, the logprobs of the response tokens."""
        hidden_RE = hidden_states(self.model, pack.tokens_T, pack.positions_T, pack.attend)[pack.rows_R]
        head_VE = self.model.get_output_embeddings().weight
        if objective is None:
            return chunked_logprobs(hidden_RE, head_VE, pack.targets_R, self._temperature)
        return chunked_loss(hidden_RE, head_VE, pack.targets_R, self._temperature, objective)


class Trainer:
    """Every rank of the default process group must make the same calls, with the same batches."""

    def __init__(
        self,
        model: Model,
        settings: Learner,
        temperature: float,
        device: torch.device,
        dtype: torch.dtype,
        memory: float = math.inf,
    ) -> None:
        """`memory` is the bytes of its device that a rank may use."""
        self.model, self._settings, self._device = model, settings, device
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._shape = Shape.of(model.config.to_dict())
        self._roomy = has_room(self._shape, settings, self._ranks, memory)
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(device.type, (self._ranks,)),
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        )
        self._start = None
        if settings.kl_weight:
            self._start = _Policy(deepcopy(model).requires_grad_(False), temperature)
            for module in (*_layers(self._start.model), self._start):
                shard(module, reshard_after_forward=True)
        self._policy = _Policy(model, temperature)
        for layer in _layers(model):
            for part in layer.children():
                if settings.compile and not hasattr(part, "layer_idx"):  # attention's runs differ each time
                    part.compile(dynamic=True)
            if settings.recompute:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
            # A layer at a time, so that no rank holds the whole model in fp32.
            shard(layer.float(), reshard_after_forward=not self._roomy)
        self._root = shard(self._policy.float(), reshard_after_forward=False)
        self._masters = dict(model.named_parameters())
        self._optimizer = torch.optim.AdamW(
            self._masters.values(),
            lr=settings.learning_rate,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        for master in self._masters.values():  # now, so that a checkpoint can be read into it
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[master] = {"step": torch.zeros((), device=device), **moments}

    def accumulate(self, batch: Batch, update: Update) -> Fit:
        """Adds the batch's gradient, and counts its fit and all ranks' work into `update`."""
        cost = partial(flops, self._shape)
        micro_batches = split(batch.samples, self._settings.micro_batch_tokens, self._ranks, cost)
        mine = micro_batches[self._rank :: self._ranks]
        sums = torch.zeros(len(Fit.__struct_fields__), device=self._device)
        for index, groups in enumerate(mine, 1):
            # With room, weights stay gathered and gradients stay local until a step's last pass.
            communicate = not self._roomy or (batch.last and index == len(mine))
            self._root.set_requires_gradient_sync(communicate)
            self._root.set_reshard_after_backward(communicate)
            packed = pack(groups, self._device)
            with torch.no_grad():
                start_logprobs_R = self._start(packed) if self._start else None
            objective = ClippedObjective(packed, self._settings, start_logprobs_R)
            (self._policy(packed, objective) * self._ranks).backward()  # FSDP averages over ranks
            sums += objective.sums
        dist.all_reduce(sums)
        loss, *totals = sums.tolist()
        responses = sum(len(sample.tokens) for sample in batch.samples)
        update.tokens += sum(map(size, chain(*micro_batches)))
        update.flops += sum(map(cost, chain(*micro_batches)))
        update.fits[batch.name] = Fit(loss, *(total / responses for total in totals))
        return update.fits[batch.name]

    def state(self) -> dict[str, Tensor]:
        """This rank's shards of all that a checkpoint holds. They are the live tensors, not copies."""
        state = {name + MASTER: master.detach() for name, master in self._masters.items()}
        for name, master in self._masters.items():
            state |= {f"{name}/{part}": value for part, value in self._optimizer.state[master].items()}
        return state

    def step(self) -> float | None:
        """Returns the gradient's norm. If that is not finite, the update is skipped and this gives None."""
        clipped = nn.utils.clip_grad_norm_(self._masters.values(), self._settings.max_grad_norm, foreach=True)
        norm = cast(DTensor, clipped).full_tensor()
        finite = bool(norm.isfinite())
        if finite:
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm) if finite else None

    def snapshot(self) -> dict[str, Tensor]:
        """The whole model in bf16, in rank 0's host memory. Other ranks get nothing."""
        weights = {}
        for name, master in self._masters.items():
            whole = cast(DTensor, master.detach().bfloat16()).full_tensor()
            if self._rank == 0:
                weights[name] = whole.cpu()
        return weights


def _layers(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
