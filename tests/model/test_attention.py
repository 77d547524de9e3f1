import pytest
import torch

from engine.model import attention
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
        output = causal(0, *inputs, None, None)
        results.append([output, *torch.autograd.grad(output, inputs, upstream.to(dtype))])
    errors = [((ours - exact).norm() / exact.norm()).item() for ours, exact in zip(*results, strict=True)]
    assert max(errors[0], errors[2], errors[3]) < 0.01
    assert errors[1] < 0.01 * (1 + offset)


@pytest.mark.filterwarnings("ignore::UserWarning")  # that a CPU has no kernel for the GPU's kind of mask
@pytest.mark.parametrize("responses", [2, 30])  # With 30, the gathered keys are too many to hold at once.
@pytest.mark.parametrize("window", [None, 9])
def test_a_gpus_way_with_a_shared_prompt_gives_the_cpus_outputs_and_gradients(monkeypatch, responses, window):
    torch.manual_seed(0)
    prompt = 40
    tokens = prompt + 2 * responses
    index = [key for start in range(prompt, tokens, 2) for key in (*range(prompt), start, start + 1)]
    queries = [prompt + 2] + [2] * (responses - 1)
    inputs = [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    upstream = torch.randn(tokens, 4, 8)

    def attend():
        causal = Causal(queries, torch.device("cpu"), [prompt + 2] * responses, torch.tensor(index))
        output = causal(0, *inputs, 0.3, window)
        return output, *torch.autograd.grad(output, inputs, upstream)

    expected = attend()
    monkeypatch.setattr(attention, "_is_gpu", lambda _: True)
    torch.testing.assert_close(attend(), expected)


@pytest.mark.parametrize(("queries", "keys"), [(160, 160), (333, 333), (170, 250)])
@pytest.mark.parametrize("window", [None, 50])
def test_blocks_of_queries_give_the_outputs_and_gradients_of_the_whole(monkeypatch, queries, keys, window):
    torch.manual_seed(0)
    inputs = [torch.randn(*sizes, 8, requires_grad=True) for sizes in ((queries, 6), (keys, 2), (keys, 2))]
    upstream = torch.randn(queries, 6, 8)

    def attend():
        output = Causal([queries], torch.device("cpu"), [keys])(0, *inputs, 0.3, window)
        return output, *torch.autograd.grad(output, inputs, upstream)

    in_blocks = attend()
    monkeypatch.setattr(attention, "_BLOCKED_LENGTHS", ())
    torch.testing.assert_close(in_blocks, attend())
