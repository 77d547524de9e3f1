"""Models that would be trained wrongly, or not at all. Each is refused early, with what to do."""

import json
import os
import selectors
import shutil
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

import azr
from engine.config_file import load
from engine.errors import AzrError
from engine.model.files import read_index
from engine.model.loading import load_model, load_skeleton
from engine.model.structure import shape_of
from engine.sampling.backend import suit_backend
from engine.support import hub

NORM = "model.norm.weight"


def damaged(source, folder, tensors=dict, **settings):
    """A copy of a model, with its tensors passed through a function and with other settings."""
    shutil.copytree(source, folder)
    save_file(tensors(load_file(source / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | settings)
    )
    return folder


def headless(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"tensors": headless}, "lack lm_head.weight"),
        ({"tensors": lambda tensors: {f"module.{name}": tensors[name] for name in tensors}}, "lack lm_head"),
        ({"tensors": lambda tensors: tensors | {NORM: torch.ones(3)}}, f"{NORM} in another shape"),
        ({"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "model.layers.1.* leaves no place"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantized"),
        ({"model_type": "of_the_future"}, "Upgrade transformers"),
        ({"model_type": "t5"}, "no causal language model"),
    ],
)
def test_the_index_is_enough_to_refuse_what_loading_refuses(tiny_models, tmp_path, damage, words):
    folder = damaged(tiny_models("qwen3"), tmp_path / "model", **damage)
    with pytest.raises(AzrError, match=words):
        load_skeleton(folder, read_index(folder))
    with pytest.raises(AzrError, match=words):
        load_model(str(folder), "auto")


def test_a_model_on_the_hub_is_refused_before_its_weights_or_a_run_folder(
    tiny_models, lottery, tmp_path, monkeypatch
):
    folder = damaged(tiny_models("qwen3"), tmp_path / "snapshot", headless)
    tensors = {name: SimpleNamespace(shape=sizes) for name, sizes in read_index(folder).items()}
    (folder / "model.safetensors").unlink()
    asked = []

    def snapshot_download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return folder

    metadata = SimpleNamespace(files_metadata={"model.safetensors": SimpleNamespace(tensors=tensors)})
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda *_, **__: metadata)
    with pytest.raises(AzrError, match=r"someone/model: its weights lack lm_head\.weight"):
        azr.train(lottery, tmp_path / "run", {"model": "someone/model"})
    assert asked == ["config.json"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("error", "words"), [(GatedRepoError, "Accept its terms"), (RepositoryNotFoundError, "spelling")]
)
def test_a_gated_or_misspelt_model_is_called_that(lottery, tmp_path, monkeypatch, error, words):
    def snapshot_download(*_, **__):
        request = httpx2.Request("GET", "http://127.0.0.1")
        raise error("401 Client Error", response=httpx2.Response(401, request=request))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(AzrError, match=words):
        azr.train(lottery, tmp_path / "run", {"model": "someone/model"})


def test_limits_that_cross_longropes_threshold_are_refused(tiny_models, lottery, tmp_path):
    settings = {"model": str(tiny_models("phi3")), "selfplay.max_response_tokens": 1000}
    with pytest.raises(AzrError, match=r"context is 1024 tokens .*LongRoPE"):
        azr.train(lottery, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_file_that_was_cut_short_is_named(tiny, tmp_path):
    (tmp_path / "model.safetensors").write_bytes((tiny / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(AzrError, match=r"model\.safetensors is damaged"):
        read_index(tmp_path)


@pytest.mark.parametrize(
    ("family", "lora_rank", "words"), [("mistral", 0, "window"), ("qwen3_5", 4, "adapters")]
)
def test_sglang_is_not_given_what_it_would_get_wrong(tiny_models, lottery, family, lora_rank, words):
    shape = shape_of(load_skeleton(tiny_models(family), index={}))
    settings = {"learner.lora_rank": lora_rank}
    assert suit_backend(load(lottery, settings), shape).sampler.backend == "builtin"
    with pytest.raises(AzrError, match=words):
        suit_backend(load(lottery, settings | {"sampler.backend": "sglang"}), shape)


def test_an_evaluation_refuses_sglang_before_it_needs_the_weights(tiny_models, tmp_path):
    folder = shutil.copytree(
        tiny_models("mistral"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    with pytest.raises(AzrError, match="ignores the sliding window"):
        azr.evaluate(folder, "held-out", {"sampler.backend": "sglang"}, out=tmp_path / "evals")
    assert not (tmp_path / "evals").exists()


def test_a_timeout_of_years_is_cut_to_what_the_hubs_client_can_wait(tmp_path, monkeypatch):
    def snapshot_download(*_, **__):
        with selectors.DefaultSelector() as selector, (tmp_path / "pipe").open("r+b", buffering=0) as pipe:
            selector.register(pipe, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return tmp_path

    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert hub.download("someone/model", [], "model") == tmp_path
