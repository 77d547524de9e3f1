"""The sampler, the learner and the saved model compute with the same weights, in full and with LoRA."""

import json
import tomllib
from itertools import product
from statistics import fmean

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from azr import open_run
from engine.commands.export import export
from engine.config_file import load
from engine.learning.checkpoint import restore
from engine.learning.trainer import Trainer
from engine.model.loading import load_model, torch_dtype
from engine.node.gpus import Gpu
from engine.node.precision import fastest_precision
from tests.runs import sets
from tests.tiny import plain_logprobs

TEXT = list(range(30, 230))
UPDATES = 5
QUICK = [("builtin", "float32", 0), ("builtin", "bfloat16", 4)]  # The rest are for the soak.


def cases():
    for backend, precision, lora_rank in product(("builtin", "sglang"), ("float32", "bfloat16"), (0, 4)):
        marks = []
        if backend == "sglang":
            marks.append(pytest.mark.sglang)
        if (backend, precision, lora_rank) not in QUICK:
            marks.append(pytest.mark.soak)
        yield pytest.param(backend, precision, lora_rank, marks=marks)


def learners_logprobs(run, version):
    config = load(str(run / "config.toml"))
    trainer = Trainer(load_model(config.model, "auto"), config, torch.device("cpu"))
    if version:
        restore(trainer, str(run / f"checkpoints/step-{version}"), dist.group.WORLD)
    return trainer.score(TEXT)


@torch.no_grad()
def transformers_logprobs(folder, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return plain_logprobs(model, TEXT[:1], TEXT[1:]).tolist()


def stored_types(folder):
    [file] = folder.glob("*.safetensors")
    return {tensor.dtype for tensor in load_file(file).values()}


@pytest.mark.parametrize(("backend", "precision", "lora_rank"), list(cases()))
def test_on_policy_all_three_agree_after_five_updates(
    azr, lottery, tiny, sampler_options, one_rank, tmp_path, backend, precision, lora_rank
):
    run = tmp_path / "run"
    settings = f"max_lag=0 steps={UPDATES + 1} precision={precision} learner.lora_rank={lora_rank}"
    settings += (
        f" learner.learning_rate={2e-3 if lora_rank else 8e-4} selfplay.solver_samples=4 checkpoint.every=99"
    )
    result = azr("train", lottery, "--run-dir", run, *sets(settings), *sampler_options(backend))
    assert (result.returncode, result.stderr) == (0, "")
    steps = open_run(run).steps()
    assert all(step.grad_norm > 0 for step in steps)
    first, last = (fmean(steps[index].mismatch.values()) for index in (0, UPDATES))
    assert last < (0.001 if precision == "float32" else 1.5 * first + 0.01)

    dtype = torch_dtype(precision)
    at_start = learners_logprobs(run, 0).mismatch(transformers_logprobs(tiny, dtype))
    limit = 0.001 if precision == "float32" else 1.5 * at_start + 0.01
    learned = learners_logprobs(run, UPDATES + 1)
    assert learned.mismatch(transformers_logprobs(tiny, dtype)) > 0.1
    saved = learned.mismatch(transformers_logprobs(run / "model", dtype))
    assert saved < limit
    assert stored_types(run / "model") == {dtype}
    assert transformers.AutoTokenizer.from_pretrained(run / "model")("a").input_ids

    export(run, tmp_path / "out", step=None, dtype=None, adapter=False)
    exported = learned.mismatch(transformers_logprobs(tmp_path / "out", "auto"))
    assert exported < limit
    assert stored_types(tmp_path / "out") == {torch.float32 if lora_rank else dtype}
    print(f"{first=:.2g} {last=:.2g} {at_start=:.2g} {saved=:.2g} {exported=:.2g}")


@pytest.mark.soak
def test_a_lora_run_resumes_in_another_precision_and_is_exported_and_scored(azr, lottery, tiny, tmp_path):
    run = tmp_path / "run"
    settings = "steps=2 learner.lora_rank=4 learner.kl_weight=0.1 learner.learning_rate=3e-3"
    assert azr("train", lottery, "--run-dir", run, *sets(settings)).returncode == 0
    chosen = fastest_precision([])
    assert open_run(run).config.precision == open_run(run).steps()[0].precision == chosen
    assert tomllib.loads((run / "config.toml").read_text())["precision"] == "auto"

    [other] = {"float32", "bfloat16"} - {chosen}
    resumed = azr("train", run / "config.toml", "--run-dir", run, *sets(f"steps=3 precision={other}"))
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert open_run(run).steps()[2].kl["lottery/solve"] > 0.01
    assert stored_types(run / "model") == {torch_dtype(other)}
    refused = azr("train", lottery, "--run-dir", run)
    assert "started with learner.lora_rank = 4" in refused.stderr

    assert azr("export", run, "adapter", "--adapter", "--dtype=float32").returncode == 0
    export(run, tmp_path / "merged", step=None, dtype=None, adapter=False)
    assert stored_types(tmp_path / "adapter") == {torch.float32}
    logprobs = [transformers_logprobs(tmp_path / name, torch.float32) for name in ("adapter", "merged")]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)

    problems = [{"id": str(n), "code": "f = abs", "input": str(n), "output": str(n)} for n in range(4)]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    suite = ["--suite=cruxeval-o=problems.jsonl", "--set=evaluation.max_tokens=12"]
    assert azr("eval", "adapter", "--baseline=merged", *suite).returncode == 0
    assert azr("eval", run, f"--baseline={tiny}", *suite).returncode == 0
    answers = {
        folder.name.partition("-")[0]: sorted((folder / "cruxeval-o.jsonl").read_text().splitlines())
        for folder in (tmp_path / "evals").iterdir()
    }
    assert answers["adapter"] == answers["merged"] != answers[tiny.name]
    assert answers["run"] != answers[tiny.name]


def test_a_sampler_that_rounds_the_learners_weights_stops_a_lagged_run(azr, lottery, inject):
    """Version 0 cannot show the fault, since the model starts in bf16."""
    inject(
        "engine.sampling.builtin",
        "copy = torch.nn.Parameter.copy_",
        "torch.nn.Parameter.copy_ = lambda self, source: copy(self, source.bfloat16())",
    )
    result = azr("train", lottery, *sets("max_lag=2 precision=float32"))
    assert result.returncode == 1
    assert result.stderr.startswith("azr: On version 1 a sampler's logprobs differ from the learner's")


def test_auto_follows_the_cap_on_the_cpus_instructions(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert fastest_precision([]) == "float32"
    assert fastest_precision([Gpu("0", "H100", 1, 1)]) == "bfloat16"
    assert fastest_precision([Gpu("0", "T4", 1, 1, capability=(7, 5))]) == "float32"
