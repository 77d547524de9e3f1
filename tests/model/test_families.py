"""Each family of models against plain transformers, on sequences that are longer than any window."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

from engine.config import LearnerSettings
from engine.messages import Request, SamplerBudget
from engine.model.activations import measure_activations
from engine.model.files import read_index
from engine.model.loading import load_model, load_skeleton
from engine.model.names import FileLayout
from engine.model.structure import is_packed, shape_of
from engine.model.tokenizer import Tokenizer
from engine.model.trial import packs_exactly
from engine.sampling.builtin.decoder import Decoder
from tests.naive import gradient_error
from tests.tiny import FAMILIES, adapted, as_version, gap, make_model, plain_model

PLAIN = {"gemma2", "qwen3_5_text", "qwen3_5"}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def folder(tiny_models, family):
    return tiny_models(family)


def test_each_takes_the_fastest_path_that_is_right_for_it(folder, family):
    assert is_packed(load_model(str(folder), "auto")) == (family not in PLAIN)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_learners_loss_and_gradients(one_rank, folder, lora_rank):
    assert gradient_error(folder, LearnerSettings(lora_rank=lora_rank)) < 1e-3


@pytest.mark.parametrize("lora", [False, True])
def test_the_samplers_logprobs_whatever_else_is_in_the_batch(folder, tmp_path, lora):
    budget = SamplerBudget(math.inf, cache_tokens=280, max_running=16, prefill_tokens=100)
    decoder = Decoder(load_model(str(folder), torch.float32), Tokenizer(folder, chat=False), budget)
    model = adapted(folder, seed=0) if lora else plain_model(folder)
    if lora:
        decoder.load(as_version(model, 1, tmp_path))
    prompts = [list(range(length)) for length in (70, 3, 130)]
    for ticket, n in enumerate([4, 1, 2]):
        decoder.submit(ticket, Request(prompt=prompts[ticket], n=n, max_tokens=30, stop=tuple("abcde")))
    replies = {}
    while not decoder.idle:
        replies.update(decoder.advance())
    gaps = [gap(model, prompt, sample) for ticket, prompt in enumerate(prompts) for sample in replies[ticket]]
    assert len(gaps) == 7
    assert max(gaps) < 1e-4


def test_weights_are_written_as_the_checkpoint_has_them(folder):
    parameters = {
        name: weight.detach() for name, weight in load_model(str(folder), "auto").named_parameters()
    }
    written = FileLayout.read(folder).whole(parameters, lambda: folder)
    torch.testing.assert_close(written, load_file(folder / "model.safetensors"), rtol=0, atol=0)


def test_experts_count_in_full_for_memory_and_in_part_for_work(tmp_path):
    """The published sizes of Qwen3-30B-A3B."""
    sizes = {"num_hidden_layers": 48, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    transformers.AutoConfig.for_model("qwen3_moe", vocab_size=151936, **sizes).save_pretrained(tmp_path)
    shape = shape_of(load_skeleton(tmp_path, index={}))
    assert round(shape.parameters / 1e9, 1) == 30.5
    assert round((shape.layers * shape.active_parameters + 2 * shape.head_parameters) / 1e9, 1) == 3.4
    assert shape.packed
    assert not shape.has_cost_model


def test_longrope_is_held_to_the_context_in_which_it_keeps_one_set_of_factors(tiny_models, monkeypatch):
    model = load_model(str(tiny_models("phi3")), "auto")
    assert shape_of(model).context == 1024
    monkeypatch.setattr("engine.model.trial.context_tokens", lambda _: 4096)
    assert not packs_exactly(model.config)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("granite", {"logits_scaling": 2.0}),
        ("phi", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_feature_that_the_packed_path_lacks_is_noticed(one_rank, tmp_path, architecture, settings):
    make_model(tmp_path, architecture, **settings)
    assert not is_packed(load_model(str(tmp_path), "auto"))
    assert gradient_error(tmp_path, LearnerSettings()) < 1e-3


def test_a_model_with_no_attention_decodes_from_its_own_state(tmp_path):
    make_model(tmp_path, "mamba")
    model = load_model(str(tmp_path), torch.float32)
    passes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    decoder = Decoder(model, Tokenizer(tmp_path, chat=False), SamplerBudget(math.inf, 999, 16, 100))
    decoder.submit(0, Request(prompt=[1] * 9, n=2, max_tokens=3))
    while not (replies := decoder.advance()):
        pass
    assert passes == [9, 2, 2]
    assert max(gap(plain_model(tmp_path), [1] * 9, sample) for sample in replies[0][1]) < 1e-4


def test_a_constant_that_bf16_would_round_stays_exact_in_fp32(one_rank, tmp_path):
    make_model(tmp_path, "gemma3_text", hidden_size=72)  # Its embedding is scaled by the root of that.
    assert gradient_error(tmp_path, LearnerSettings()) < 1e-4


def test_a_stored_copy_of_a_tied_head_is_not_counted(tiny):
    index = read_index(tiny)
    with_copy = index | {"lm_head.weight": index["model.embed_tokens.weight"]}
    assert shape_of(load_skeleton(tiny, with_copy)) == shape_of(load_skeleton(tiny, index))


def test_scores_count_for_memory_only_where_attention_keeps_them(tiny_models):
    capped, hybrid = (
        measure_activations(load_skeleton(tiny_models(family), index={})) for family in ("gemma2", "qwen3_5")
    )
    assert capped.pair == 4 * (2 + 4 + 2)  # For each head: the capped score, and its softmax in both types.
    assert hybrid.pair == 0
    assert 5_000 < hybrid.token < 30_000
