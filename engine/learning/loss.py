"""The clipped objective with its entropy bonus, computed a chunk of logits at a time.

Logits are made of hidden states and a head. Where the head is None, the hidden states are logits already.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.config import LearnerSettings
from engine.learning.packing import Pack
from engine.messages import BatchStats

# (logprobs_C, entropy_C, which response tokens they are) -> their part of the loss
Objective = Callable[[Tensor, Tensor, slice], Tensor]

_MAX_LOG_RATIO = 20.0


class ClippedObjective:
    """The loss on one pack. `sums` gathers the fields of `BatchStats`."""

    def __init__(self, pack: Pack, settings: LearnerSettings, start_logprobs_R: Tensor | None) -> None:
        self._pack = pack
        self._settings = settings
        self._start_logprobs_R = start_logprobs_R
        self.sums = torch.zeros(len(BatchStats.__struct_fields__), device=pack.tokens_T.device)

    def __call__(self, logprobs_C: Tensor, entropy_C: Tensor, chunk: slice) -> Tensor:
        pack = self._pack
        settings = self._settings
        advantages_C = pack.advantages_R[chunk]
        log_ratio_C = logprobs_C - pack.sampled_logprobs_R[chunk]
        ratio_C = log_ratio_C.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
        bounded_C = self._bound(ratio_C, logprobs_C, advantages_C)
        kl_C = self._kl(logprobs_C, chunk)
        gain_C = bounded_C * advantages_C + settings.entropy_bonus * entropy_C - settings.kl_weight * kl_C
        loss = -(pack.weights_R[chunk] * gain_C).sum()
        if not pack.empty:
            clipped = ((bounded_C != ratio_C) & (advantages_C != 0)).sum()
            figures = [loss, entropy_C.sum(), clipped, log_ratio_C.abs().sum(), kl_C.sum()]
            self.sums += torch.stack(figures).detach()
        return loss

    def _bound(self, ratio_C: Tensor, logprobs_C: Tensor, advantages_C: Tensor) -> Tensor:
        """The ratio that multiplies each advantage, held inside the trust region."""
        settings = self._settings
        if settings.importance_cap is not None:
            # The trust region is around the learner's own policy. With one update a step, that ratio is 1.
            own_ratio_C = (logprobs_C - logprobs_C.detach()).exp()
            return ratio_C.detach().clamp(max=settings.importance_cap) * own_ratio_C
        # min(ratio * A, clip(ratio) * A), with the ratio also capped where A is negative.
        return torch.where(
            advantages_C >= 0,
            ratio_C.clamp(max=1 + settings.clip),
            ratio_C.clamp(1 - settings.clip, settings.ratio_cap),
        )

    def _kl(self, logprobs_C: Tensor, chunk: slice) -> Tensor:
        """An estimate at each token of the KL divergence from the starting model, or 0 with no penalty."""
        if self._start_logprobs_R is None:
            return torch.zeros_like(logprobs_C)
        gap_C = (self._start_logprobs_R[chunk] - logprobs_C).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return gap_C.exp() - gap_C - 1


def _chunks(hidden_RE: Tensor, head_VE: Tensor | None, chunk_logits: int) -> list[slice]:
    """The runs of rows whose logits are made together."""
    rows = max(1, chunk_logits // (hidden_RE.shape[1] if head_VE is None else len(head_VE)))
    return [slice(start, start + rows) for start in range(0, len(hidden_RE), rows)]


def _distributions(hidden_CE: Tensor, head_VE: Tensor | None, temperature: float) -> Tensor:
    """Each row's logprobs over the whole vocabulary."""
    logits_CV = hidden_CE.clone() if head_VE is None else hidden_CE @ head_VE.T
    return logits_CV.float().div_(temperature).log_softmax(-1)


def chunked_logprobs(
    hidden_RE: Tensor, head_VE: Tensor | None, targets_R: Tensor, temperature: float, chunk_logits: int
) -> Tensor:
    """The logprob of each row's target."""
    parts = [
        _distributions(hidden_RE[chunk], head_VE, temperature).gather(1, targets_R[chunk, None])
        for chunk in _chunks(hidden_RE, head_VE, chunk_logits)
    ]
    return torch.cat(parts)[:, 0]


def chunked_loss(
    hidden_RE: Tensor,
    head_VE: Tensor | None,
    targets_R: Tensor,
    temperature: float,
    chunk_logits: int,
    objective: Objective,
) -> Tensor:
    """The objective over all rows, as a loss that can be differentiated."""
    loss: Tensor = _ChunkedLoss.apply(hidden_RE, head_VE, targets_R, temperature, chunk_logits, objective)
    return loss


def _differentiate(
    logprobs_CV: Tensor, targets_C: Tensor, temperature: float, objective: Objective, chunk: slice
) -> tuple[Tensor, Tensor]:
    """A chunk's part of the loss, and its gradient by the logits, which overwrites `logprobs_CV`."""
    targets_C1 = targets_C[:, None]
    probs_CV = logprobs_CV.exp()
    logprobs_C = logprobs_CV.gather(1, targets_C1)[:, 0].requires_grad_()
    entropy_C = torch.linalg.vecdot(probs_CV, logprobs_CV).neg_().requires_grad_()
    with torch.enable_grad():
        loss = objective(logprobs_C, entropy_C, chunk)
    d_logprobs_C, d_entropy_C = torch.autograd.grad(loss, (logprobs_C, entropy_C))
    d_logprobs_C1 = d_logprobs_C[:, None] / temperature
    d_entropy_C1 = d_entropy_C[:, None] / temperature

    # By the logits, d(logprob) = onehot - p, and d(entropy) = -p * (log p + entropy).
    d_logits_CV = logprobs_CV.mul_(-d_entropy_C1)
    d_logits_CV.sub_(d_entropy_C1 * entropy_C[:, None] + d_logprobs_C1)
    d_logits_CV.mul_(probs_CV)
    d_logits_CV.scatter_add_(1, targets_C1, d_logprobs_C1)
    return loss, d_logits_CV


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)  # This needs no second matrix of the total's size.
    else:
        total += left @ right


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that none are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_RE: Tensor,
        head_VE: Tensor | None,
        targets_R: Tensor,
        temperature: float,
        chunk_logits: int,
        objective: Objective,
    ) -> Tensor:
        loss = torch.zeros((), device=hidden_RE.device)
        d_hidden_RE = torch.empty_like(hidden_RE)
        d_head_VE = None
        if head_VE is not None and head_VE.requires_grad:
            d_head_VE = torch.zeros_like(head_VE, dtype=torch.float32)
        for chunk in _chunks(hidden_RE, head_VE, chunk_logits):
            logprobs_CV = _distributions(hidden_RE[chunk], head_VE, temperature)
            part, d_logits_CV = _differentiate(logprobs_CV, targets_R[chunk], temperature, objective, chunk)
            d_logits_CV = d_logits_CV.to(hidden_RE.dtype)
            loss += part
            d_hidden_RE[chunk] = d_logits_CV if head_VE is None else d_logits_CV @ head_VE
            if d_head_VE is not None:
                _add_product(d_head_VE, d_logits_CV.T, hidden_RE[chunk])
            del logprobs_CV, d_logits_CV  # before the next chunk is made
        if d_head_VE is not None:
            d_head_VE = d_head_VE.to(hidden_RE.dtype)
        ctx.save_for_backward(d_hidden_RE, d_head_VE)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor | None, None, None, None, None]:
        d_hidden_RE, d_head_VE = ctx.saved_tensors
        if d_head_VE is not None:  # A frozen head has none.
            d_head_VE.mul_(d_loss)
        return d_hidden_RE.mul_(d_loss), d_head_VE, None, None, None, None
