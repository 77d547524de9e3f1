"""One rank's part in training: fp32 master weights sharded by FSDP2, and compute in a narrower type."""

from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from engine.config import Learner
from engine.learning.loss import ClippedObjective, Objective, chunked_loss
from engine.learning.packing import Pack, pack, size, split
from engine.messages import Batch, Fit
from engine.model import Model, hidden_states


class _Policy(nn.Module):
    """The root of the sharded model, so that the head's weights are gathered while the loss uses them."""

    def __init__(self, model: Model, temperature: float) -> None:
        super().__init__()
        self.model, self._temperature = model, temperature

    def forward(self, pack: Pack, objective: Objective) -> Tensor:
        hidden_TE = hidden_states(self.model, pack.tokens_T, pack.positions_T, pack.attend)
        head_VE = self.model.get_output_embeddings().weight
        return chunked_loss(hidden_TE[pack.rows_R], head_VE, pack.targets_R, self._temperature, objective)


class Trainer:
    """Every rank of the default process group must make the same calls, with the same batches."""

    def __init__(
        self, model: Model, settings: Learner, temperature: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self._settings, self._device = model, settings, device
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._roomy = _has_room(model.num_parameters(), self._ranks, device)
        self._policy = _Policy(model, temperature)
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(device.type, (self._ranks,)),
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            reshard_after_forward=not self._roomy,
        )
        for layer in [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]:
            if settings.recompute:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
            shard(layer.float())  # a layer at a time, so that no rank holds the whole model in fp32
        self._root = shard(self._policy.float())
        self._masters = dict(model.named_parameters())
        self._optimizer = torch.optim.AdamW(
            self._masters.values(),
            lr=settings.learning_rate,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def accumulate(self, batch: Batch) -> tuple[Fit, int]:
        """Adds the batch's gradient. Returns how it fits, and the tokens that all ranks ran for it."""
        micro_batches = split(batch.samples, self._settings.micro_batch_tokens, self._ranks)
        mine = micro_batches[self._rank :: self._ranks]
        sums = torch.zeros(4, device=self._device)
        for index, groups in enumerate(mine, 1):
            # With room, weights stay gathered and gradients stay local until a step's last pass.
            communicate = not self._roomy or (batch.last and index == len(mine))
            self._root.set_requires_gradient_sync(communicate)
            self._root.set_reshard_after_backward(communicate)
            packed = pack(groups, self._device)
            objective = ClippedObjective(packed, self._settings)
            (self._policy(packed, objective) * self._ranks).backward()  # FSDP averages over ranks
            sums += objective.sums
        dist.all_reduce(sums)
        loss, *totals = sums.tolist()
        responses = sum(len(sample.tokens) for sample in batch.samples)
        tokens = sum(size(group) for groups in micro_batches for group in groups)
        return Fit(loss, *(total / responses for total in totals)), tokens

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


def _has_room(parameters: int, ranks: int, device: torch.device) -> bool:
    """Whether whole bf16 weights and fp32 gradients (6 bytes) fit beside the shards (16) and activations."""
    if device.type == "cpu":
        return True
    return parameters * (6 + 16 / ranks) < 0.5 * torch.cuda.get_device_properties(device).total_memory
