"""Draws each sample's next token from its logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import AzrError
from engine.messages import Request

_SORTED_ROWS = 16  # at a time, since a sort takes several times the memory of its logits


def narrow(logits_RV: Tensor, requests: Sequence[Request]) -> None:
    """Rules out all of a row's tokens but the likeliest one, or but the nucleus, if its request says so."""
    device = logits_RV.device
    if greedy := [row for row, request in enumerate(requests) if not request.temperature]:
        rows_G = torch.tensor(greedy, device=device)
        best_G = logits_RV[rows_G].argmax(-1)
        best_logits_G = logits_RV[rows_G, best_G]
        logits_RV[rows_G] = -torch.inf
        logits_RV[rows_G, best_G] = best_logits_G
    cut = [row for row, request in enumerate(requests) if request.temperature and request.top_p < 1]
    for start in range(0, len(cut), _SORTED_ROWS):
        rows = cut[start : start + _SORTED_ROWS]
        logits_RV[rows] = _nucleus(logits_RV[rows], [requests[row] for row in rows])


def _nucleus(logits_RV: Tensor, requests: Sequence[Request]) -> Tensor:
    settings = [(request.temperature, request.top_p) for request in requests]
    temperatures_R1, top_p_R1 = torch.tensor(settings, device=logits_RV.device).split(1, dim=1)
    probs_RV, order_RV = (logits_RV / temperatures_R1).softmax(-1).sort(descending=True)
    beyond_RV = probs_RV.cumsum(-1) - probs_RV >= top_p_R1
    return logits_RV.masked_fill(beyond_RV.scatter(1, order_RV, beyond_RV), -torch.inf)


def draw(
    logits_RV: Tensor, temperatures: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """A token for each row, by inverse CDF, and its logprob. That takes one random number a row, not V."""
    temperatures_R1, uniforms_R1 = torch.tensor([temperatures, uniforms], device=logits_RV.device)[..., None]
    probs_RV = (logits_RV / temperatures_R1).softmax(-1)
    cumulative_RV = probs_RV.cumsum(-1)
    if not cumulative_RV[:, -1].isfinite().all():
        raise AzrError("The model's logits are not finite. Lower learner.learning_rate.")
    # Above 0 and at most the total, so that the token found has a probability above 0.
    mass_R1 = uniforms_R1.clamp(1e-30, 1) * cumulative_RV[:, -1:]
    tokens_R1 = torch.searchsorted(cumulative_RV, mass_R1)
    is_possible_R1 = probs_RV.gather(1, tokens_R1) > 0
    if not is_possible_R1.all():  # A GPU sums in parallel, so its sums may rise by rounding alone.
        tokens_R1 = tokens_R1.where(is_possible_R1, probs_RV.argmax(-1, keepdim=True))
    return tokens_R1[:, 0].tolist(), probs_RV.gather(1, tokens_R1)[:, 0].log().tolist()
