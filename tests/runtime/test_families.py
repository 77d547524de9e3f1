"""Each family of models through the command line: two steps, and an export."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from azr import open_run
from tests.runs import assert_whole, sets
from tests.tiny import ARCHITECTURES, FAMILIES, make_model


def runs():
    for family in (*ARCHITECTURES, *FAMILIES):
        for lora_rank in (0, 4):
            is_quick = (family, lora_rank) == ("qwen3_5", 0)
            yield pytest.param(family, lora_rank, marks=() if is_quick else pytest.mark.soak)


@pytest.mark.parametrize(("family", "lora_rank"), list(runs()))
def test_it_trains_and_its_export_has_the_names_of_the_original(
    azr, lottery, tiny_models, tmp_path, family, lora_rank
):
    folder = tiny_models(family)
    settings = sets(f"model={folder} steps=2 precision=float32 learner.lora_rank={lora_rank}")
    for result in (azr("train", lottery, "--run-dir=run", *settings), azr("export", "run", "export")):
        assert (result.returncode, result.stderr) == (0, "")
    assert_whole(tmp_path / "run", 2)
    assert max(step.fresh_mismatch for step in open_run(tmp_path / "run").steps()) < 1e-3

    original = load_file(folder / "model.safetensors")
    for saved in ["export"] if lora_rank else ["export", "run/model"]:
        tensors = load_file(tmp_path / saved / "model.safetensors")
        assert tensors.keys() == original.keys()
        assert not all(torch.equal(tensors[name].float(), original[name].float()) for name in original)
        _, found = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / saved, output_loading_info=True
        )
        assert not found["missing_keys"]


@pytest.mark.soak
@pytest.mark.parametrize("family", ["qwen3_5", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("setting", ["learner.ranks=2", "learner.compile=true", "learner.recompute=true"])
def test_it_trains_with_each_of_the_learners_options(azr, lottery, tiny_models, tmp_path, family, setting):
    settings = sets(f"model={tiny_models(family)} steps=2 precision=float32 {setting}")
    result = azr("train", lottery, "--run-dir=run", *settings)
    assert (result.returncode, result.stderr) == (0, "")
    steps = open_run(tmp_path / "run").steps()
    assert max(step.fresh_mismatch for step in steps) < 1e-3
    assert all(step.grad_norm for step in steps)


@pytest.mark.soak
@pytest.mark.sglang
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3_text", "olmo3", "phi3", "qwen3_moe"])
def test_it_trains_on_sglang(azr, lottery, sampler_options, tmp_path, family):
    without_window = {"sliding_window": None} if family == "mistral" else {}
    folder = make_model(tmp_path / "model", family, **without_window)
    if family == "olmo3":  # SGLang reads its rotary base only where the published models have it.
        config = json.loads((folder / "config.json").read_text())
        config["rope_theta"] = config.pop("rope_parameters")["full_attention"]["rope_theta"]
        (folder / "config.json").write_text(json.dumps(config))
    settings = sets(f"model={folder} steps=2 precision=float32 selfplay.batch_size=2 selfplay.probes=2")
    result = azr("train", lottery, "--run-dir=run", *settings, *sampler_options("sglang"))
    assert (result.returncode, result.stderr) == (0, "")
    assert max(step.fresh_mismatch for step in open_run(tmp_path / "run").steps()) < 1e-3
