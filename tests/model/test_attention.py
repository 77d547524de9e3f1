import pytest
import torch

from engine.model.attention import Causal


@pytest.mark.parametrize("offset", [0, 20])
def test_bf16_attention_and_its_gradients_follow_fp32_even_where_scores_are_large(offset):
    torch.manual_seed(0)
    causal = Causal(
        [150, 100, 5],
        torch.device("cpu"),
        [150, 160, 5],
        torch.tensor([*range(150), *range(60), *range(150, 255)]),
    )
    given = [
        (torch.randn(255, heads, 32) + shift).bfloat16() for heads, shift in ((4, 0), (2, offset), (2, 0))
    ]
    upstream, results = torch.randn(255, 4, 32), []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in given]
        output = causal(0, *inputs, None)
        results.append([output, *torch.autograd.grad(output, inputs, upstream.to(dtype))])
    errors = [((ours - exact).norm() / exact.norm()).item() for ours, exact in zip(*results, strict=True)]
    assert max(errors[0], errors[2], errors[3]) < 0.01
    assert errors[1] < 0.01 * (1 + offset)
