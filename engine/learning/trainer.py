"""One rank's part in training: fp32 master weights sharded by FSDP2, and compute in the policy's type."""

from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from engine.config import Config
from engine.learning.dealing import flops, one_by_one, size, split
from engine.learning.loss import ClippedObjective, Objective, chunked_logprobs, chunked_loss
from engine.learning.packing import Pack, pack
from engine.learning.snapshot import deal_tensors, host_tensors
from engine.messages import Batch, BatchStats, CheckText, RankBudget, Sample, Update
from engine.model import lora
from engine.model.forward import hidden_states, plain_logits
from engine.model.loading import torch_dtype
from engine.model.memory import computes_with_masters
from engine.model.structure import Model, blocks, is_packed, shape_of

MASTER = "/master"  # ends a weight's key in a checkpoint


class _Policy(nn.Module):
    """The root of the sharded model, so that the head's weights are gathered while the loss uses them."""

    def __init__(self, model: Model, chunk_logits: int) -> None:
        super().__init__()
        self.model = model
        self._chunk_logits = chunk_logits

    def forward(self, pack: Pack, temperature: float, objective: Objective | None = None) -> Tensor:
        """The loss or, with no objective, the logprobs of the response tokens."""
        if is_packed(self.model):
            hidden_RE = hidden_states(self.model, pack.tokens_T, pack.positions_T, pack.attend)[pack.rows_R]
            head_VE = self.model.get_output_embeddings().weight
        else:  # The pack holds one sample, and the model applies its own head.
            hidden_RE = plain_logits(self.model, pack.tokens_T, last=len(pack.rows_R))
            head_VE = None
        if objective is None:
            return chunked_logprobs(hidden_RE, head_VE, pack.targets_R, temperature, self._chunk_logits)
        return chunked_loss(hidden_RE, head_VE, pack.targets_R, temperature, self._chunk_logits, objective)


class Trainer:
    """Trains `model`, in full or through LoRA adapters.

    Every rank of the default process group must make the same calls, with the same batches.
    """

    def __init__(
        self,
        model: Model,
        config: Config,
        device: torch.device,
        budget: RankBudget = RankBudget(),  # noqa: B008 (it is frozen)
        adapter_folder: str | None = None,
    ) -> None:
        """`budget` says how speed is traded for memory. Adapters start from `adapter_folder`."""
        settings = config.learner
        self.model = model
        self._settings = settings
        self._temperature = config.selfplay.temperature
        self._dtype = torch_dtype(config.dtype)
        self._device = device
        self._rank = dist.get_rank()
        self._ranks = dist.get_world_size()
        self._mesh = init_device_mesh(device.type, (self._ranks,))
        self._shape = shape_of(model)
        self._budget = budget
        self._computes_with_masters = computes_with_masters(config, self._ranks, budget)

        self.adapter = lora.adapter_config(model, settings) if settings.lora_rank else None
        if self.adapter:
            torch.manual_seed(Random(config.seed).getrandbits(63))
            lora.add_adapters(model, self.adapter)
        if adapter_folder:
            _make_masters(model)
            lora.load_adapters(model, Path(adapter_folder))
        self._starting_copy = self._shard_copy() if settings.kl_weight and not self.adapter else None
        self._policy = _Policy(model, budget.chunk_logits)
        self._root = self._shard_policy()
        self._masters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = self._make_optimizer()
        self._snapshot: dict[str, Tensor] = {}

    def accumulate(self, batch: Batch, update: Update) -> BatchStats:
        """Adds the batch's gradient, and counts its statistics and all ranks' work into `update`."""
        cost = partial(flops, self._shape, self._settings.lora_rank)
        samples = self._with_gradient(batch.samples)
        if self._shape.packed:
            micro_batches = split(samples, self._settings.micro_batch_tokens, self._ranks, cost)
        else:
            micro_batches = one_by_one(samples, self._ranks, cost)
        if batch.last and not samples:
            micro_batches = [[]] * self._ranks  # The step's last pass gathers its gradient.
        mine = micro_batches[self._rank :: self._ranks]
        sums = torch.zeros(len(BatchStats.__struct_fields__), device=self._device)
        for index, groups in enumerate(mine, 1):
            ends_step = batch.last and index == len(mine)
            self._root.set_requires_gradient_sync(ends_step or not self._budget.whole_gradients)
            self._root.set_reshard_after_backward(ends_step or not self._budget.whole_weights)
            packed = pack(groups, self._device)
            objective = ClippedObjective(packed, self._settings, self._starting_logprobs(packed))
            loss = self._policy(packed, self._temperature, objective)
            (loss * self._ranks).backward()  # FSDP averages over ranks
            sums += objective.sums
        dist.all_reduce(sums)
        loss, *totals = sums.tolist()
        responses = sum(len(sample.tokens) for sample in samples)
        update.tokens += sum(map(size, chain(*micro_batches)))
        update.flops += sum(map(cost, chain(*micro_batches)))
        stats = BatchStats(loss, *(total / max(1, responses) for total in totals))
        if samples:
            update.stats[batch.name] = stats
        return stats

    def _with_gradient(self, samples: list[Sample]) -> list[Sample]:
        """The samples that can change the gradient."""
        if self._settings.entropy_bonus or self._settings.kl_weight:
            return samples
        return [sample for sample in samples if sample.advantage]

    def step(self, learning_rate: float) -> float | None:
        """Updates the weights, and returns the gradient's norm. None: it was not finite, so nothing moved."""
        self._optimizer.param_groups[0]["lr"] = learning_rate
        clipped = nn.utils.clip_grad_norm_(self._masters.values(), self._settings.max_grad_norm, foreach=True)
        norm = whole(clipped)
        finite = bool(norm.isfinite())
        if finite:
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm) if finite else None

    @torch.no_grad()
    def score(self, tokens: list[int]) -> CheckText:
        """The text's logprobs under the current weights, by the same forward pass that training uses."""
        first, *rest = tokens
        sample = Sample(prompt=[first], tokens=rest, logprobs=[0.0] * len(rest), advantage=0.0, weight=0.0)
        logprobs_R = self._policy(pack([[sample]], self._device), 1.0)
        return CheckText(tokens, logprobs_R.tolist())

    def state(self) -> dict[str, Tensor]:
        """This rank's shards of all that a checkpoint holds. They are the live tensors, not copies."""
        state = {name + MASTER: master.detach() for name, master in self._masters.items()}
        for name, master in self._masters.items():
            state |= {f"{name}/{part}": value for part, value in self._optimizer.state[master].items()}
        return state

    def snapshot(self, holders: int = 1) -> dict[str, Tensor]:
        """This rank's part of a copy of the trained weights, in the policy's type and in host memory.

        Each tensor goes whole to one of the first `holders` ranks. The next snapshot overwrites it.
        """
        on_gpu = self._device.type == "cuda"
        if self._rank < holders and not self._snapshot:
            mine = deal_tensors(self._masters, holders)[self._rank]
            self._snapshot = host_tensors(mine, self._dtype, pinned=on_gpu)
        for name, master in self._masters.items():
            gathered = whole(master.detach().to(self._dtype))
            if name in self._snapshot:
                self._snapshot[name].copy_(gathered, non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize(self._device)
        return dict(self._snapshot)

    @torch.no_grad()
    def _starting_logprobs(self, packed: Pack) -> Tensor | None:
        """The logprobs that the KL penalty holds the policy to, if there is one."""
        if not self._settings.kl_weight:
            return None
        with lora.adapters_off(self.model):
            logprobs_R: Tensor = (self._starting_copy or self._policy)(packed, self._temperature)
        return logprobs_R

    def _shard_copy(self) -> _Policy:
        copy = _Policy(deepcopy(self.model).requires_grad_(False), self._budget.chunk_logits)
        for weight in copy.parameters():
            weight.data = weight.data.to(self._dtype)
        for module in (*blocks(copy.model), copy):
            self._shard(module, reshard_after_forward=True)
        return copy

    def _shard_policy(self) -> FSDPModule:
        unsharded = self._unsharded_weights()
        for weight in self.model.parameters():
            if weight in unsharded:
                # As it was loaded, a weight may be a mapping of its file, and no master may stay that.
                weight.data = weight.data.to(self._device, self._dtype, copy=weight.requires_grad)
            elif not weight.requires_grad:
                weight.data = weight.data.to(self._dtype)
        for block in blocks(self.model):
            for part in block.children():
                if self._settings.compile and not hasattr(part, "layer_idx"):  # attention's runs differ
                    part.compile(dynamic=True)
            if self._settings.recompute:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            # A block at a time, so that no rank holds the whole model in fp32.
            _make_masters(block)
            self._shard(block, reshard_after_forward=not self._budget.whole_weights, unsharded=unsharded)
        _make_masters(self._policy)
        return self._shard(self._policy, reshard_after_forward=False, unsharded=unsharded)

    def _unsharded_weights(self) -> set[nn.Parameter]:
        """The weights that each rank keeps whole, and that are never gathered or copied."""
        if self._computes_with_masters:
            return set(self.model.parameters())
        if self._budget.whole_weights or self._ranks == 1:
            return {weight for weight in self.model.parameters() if not weight.requires_grad}
        return set()

    def _shard(
        self, module: nn.Module, reshard_after_forward: bool, unsharded: set[nn.Parameter] | None = None
    ) -> FSDPModule:
        return fully_shard(
            module,
            mesh=self._mesh,
            mp_policy=MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False),
            reshard_after_forward=reshard_after_forward,
            ignored_params=unsharded,
        )

    def _make_optimizer(self) -> torch.optim.AdamW:
        optimizer = torch.optim.AdamW(
            self._masters.values(),
            betas=self._settings.betas,
            weight_decay=self._settings.weight_decay,
            fused=True,
        )
        for master in self._masters.values():  # now, so that a checkpoint can be read into it
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[master] = {"step": torch.zeros((), device=self._device), **moments}
        return optimizer


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor, which every rank must ask for together if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _make_masters(module: nn.Module) -> None:
    """Widens the weights that are trained to fp32."""
    for weight in module.parameters():
        if weight.requires_grad and weight.dtype != torch.float32:
            weight.data = weight.data.float()
