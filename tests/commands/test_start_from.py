"""Going on from a run: with its own config, with its weights and buffers, or with its tasks alone."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from azr import AzrError, export, open_run, prompts, train
from engine.learning.checkpoint import read_weights
from engine.model.loading import torch_dtype
from tests.runs import assert_whole, sets

STILL = {"steps": 1, "learner.learning_rate": 0, "selfplay.seed_rounds": 0, "selfplay.buffer_size": 16}


def masters(run):
    return read_weights(run.path / f"checkpoints/step-{run.checkpoints()[-1]}", torch_dtype("float32"))


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(ours[name].equal(theirs[name]) for name in ours)


@pytest.fixture(scope="module")
def source(lottery, tmp_path_factory):
    """A run whose buffer has evicted tasks, and whose bf16 model is not its master weights."""
    settings = {"steps": 6, "precision": "bfloat16", "learner.warmup_steps": 2, "learner.decay": "linear"}
    return train(lottery, tmp_path_factory.mktemp("source"), settings)


def test_each_step_has_its_learning_rate(source):
    rates = [step.learning_rate / 1e-4 for step in source.steps()]
    assert rates == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.soak
def test_a_new_run_takes_over_the_weights_and_the_buffers_and_outlives_its_source(
    azr, lottery, source, tmp_path
):
    copy = shutil.copytree(source.path, tmp_path / "old")
    options = sets(" ".join(f"{key}={value}" for key, value in STILL.items()))
    result = azr("train", lottery, "--from=old", "--run-dir=new", *options)
    assert (result.returncode, result.stderr) == (0, "")
    assert "is a run already" in azr("train", lottery, "--from=new", "--run-dir=old").stderr
    assert "Add --from" in azr("train", "new", "--run-dir=again").stderr
    shutil.rmtree(copy)

    result = azr("train", "new", "--set=steps=2")
    assert (result.returncode, result.stderr) == (0, "")
    new = open_run(tmp_path / "new")
    assert (new.origin.run, new.origin.steps) == (str(copy), 6)
    assert_whole(new.path, 2)
    assert_same_weights(masters(new), masters(source))
    seeds = {task.task for task in new.tasks(step=-1)}
    assert len(seeds) == 16
    assert seeds < {task.task for task in source.tasks()}
    assert seeds & {task.task for task in source.tasks(step="4:") if task.new}


@pytest.mark.soak
def test_adapters_of_the_same_rank_go_on_and_others_are_merged(lottery, tmp_path):
    lora = {"learner.lora_rank": 4, "precision": "bfloat16"}
    old = train(lottery, tmp_path / "old", lora | {"steps": 2, "learner.learning_rate": 0.01})
    same = train(lottery, tmp_path / "same", lora | STILL, start_from=old)
    assert_same_weights(masters(same), masters(old))
    with pytest.raises(AzrError, match=r"set learner\.lora_rank = 4"):
        train(lottery, tmp_path / "wider", lora | {"learner.lora_rank": 8}, start_from=old)
    assert not (tmp_path / "wider").exists()
    failing = lora | {"selfplay.max_prompt_tokens": 1}
    with pytest.raises(AzrError, match="shortest"):
        train(lottery, tmp_path / "full", failing, start_from=old)
    with pytest.raises(AzrError, match="lora_alpha = 32"):
        train(tmp_path / "full", overrides={"learner.lora_alpha": 4})
    full = train(lottery, tmp_path / "full", STILL, start_from=old)
    assert_same_weights(masters(full), load_file(full.path / "start/model/model.safetensors"))


@pytest.mark.soak
def test_adapters_bring_along_a_base_that_lies_in_their_run(lottery, source, tmp_path):
    lora = STILL | {"learner.lora_rank": 4}
    middle = train(lottery, tmp_path / "middle", lora, start_from=source)
    last = train(lottery, tmp_path / "last", lora, start_from=middle)
    shutil.rmtree(middle.path)
    export(last, tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == masters(source).keys()


def test_the_tasks_that_inspect_prints_are_checked_and_seed_a_run(azr, lottery, source, tmp_path):
    printed = azr("inspect", source.path, "tasks", "--step=0:1", "--json").stdout
    tasks = [json.loads(line) for line in printed.splitlines()]
    broken = json.dumps(tasks[0] | {"program": "def f(x): return 1 // 0"})
    (tmp_path / "tasks.jsonl").write_text(f"{printed}\n{broken}\n")
    checked = azr("check", "tasks.jsonl", "--set=selfplay.kinds=['tests.runs:LOTTERY']").stdout.splitlines()
    assert [json.loads(line)["output"] for line in checked] == [task["outputs"][0] for task in tasks] + [None]

    settings = "steps=1 selfplay.seed_file=tasks.jsonl selfplay.seed_rounds=0 selfplay.start=empty"
    result = azr("train", lottery, "--run-dir=run", *sets(settings))
    assert (
        f"seed rejected  at=tasks.jsonl, line {len(tasks) + 2}  kind=lottery  reason=error" in result.stdout
    )
    assert {task.task for task in open_run(tmp_path / "run").tasks(step=-1)} == {
        task["task"] for task in tasks
    }


def test_prompts_prints_what_the_runs_first_proposer_got(source):
    assert prompts(source)[0].text == source.rollouts(step=-1)[0].prompt
