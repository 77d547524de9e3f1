"""The suite that comes with azr, and gains during training."""

import ast
import hashlib
import json
from pathlib import Path
from random import Random

from azr import evaluate, open_run
from engine import config_file
from engine.evaluation import tasks
from engine.evaluation.families import generate, read_families
from engine.evaluation.suites import load_suites
from engine.selfplay.structure import structure
from tests.runs import sets

HELD_OUT = read_families(Path(tasks.__file__).with_name("held_out.toml"))
TUNING = read_families(Path(__file__).parents[2] / "bench/tuning.toml")


def test_the_suite_stays_as_it_is():
    tasks = [(line.program, line.input, line.inputs) for line in generate(HELD_OUT, rounds=2)]
    assert hashlib.sha256(repr(tasks).encode()).hexdigest()[:8] == "c63c78da"


def test_no_tuning_family_has_the_structure_and_the_type_of_input_of_a_held_out_one():
    def marks(families):
        drawn = [family.draw("deduction", Random(0)) for family in families.values()]
        return {(structure(task.program), type(ast.literal_eval(task.input))) for task in drawn}

    assert marks(HELD_OUT) & marks(TUNING) == set()


def test_each_task_is_valid_and_is_solved_by_its_own_answer(tmp_path):
    [suite] = load_suites(["held-out"], config_file.build({"model": "none"}))
    rows = []
    for problem in suite.problems:
        kind, task = problem.checks
        own = {"deduction": task.outputs[0], "abduction": task.inputs[0], "induction": task.program}
        rows.append(json.dumps({"id": problem.id, "answer": own[kind.name]}))
        assert not kind.many_inputs or len(set(task.outputs)) > 1
    (tmp_path / "answers.jsonl").write_text("\n".join(rows))
    scores = evaluate(None, "held-out", answers=tmp_path / "answers.jsonl")
    assert [(score.n, score.pass_at[1]) for score in scores] == [(240, 100), (80, 100), (80, 100), (80, 100)]


def test_a_resumed_run_prints_its_gain_over_the_start_unless_it_is_asked_otherwise(azr, lottery, tmp_path):
    settings = "evaluation.suites=['held-out'] evaluation.limit=3 evaluation.also_greedy=true"
    assert (
        azr("train", lottery, "--run-dir=run", *sets(f"{settings} steps=1 evaluation.samples=2")).returncode
        == 0
    )
    printed = azr("train", "run", *sets("steps=2 evaluation.samples=3")).stdout
    scores = {
        (record.version, record.score.suite): record.score
        for record in open_run(tmp_path / "run").evaluations()
    }
    assert scores[0, "held-out"].gain is None
    assert scores[1, "held-out"].baseline == scores[0, "held-out"].pass_at[1]
    assert scores[2, "held-out"].gain is None  # It has more samples than the start had.
    low, high = scores[2, "held-out-greedy:induction"].gain_interval
    assert low < 0 < high
    assert [line.split()[1] for line in printed.splitlines() if " before " in line] == [
        f"held-out-greedy{part}" for part in ("", ":deduction", ":abduction", ":induction")
    ]
