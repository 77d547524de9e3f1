"""Files of tasks as suites, and the compact style's scripts."""

import json

import pytest
import trio

import azr
from engine import config_file
from engine.evaluation.answers import Answerer
from engine.evaluation.scores import grade_suite
from engine.evaluation.suites import load_suites
from engine.messages import Completion
from engine.model.tokenizer import Tokenizer

DOUBLE = "def f(x):\n    return 2 * x"
TASKS = [
    {"kind": "deduction", "program": DOUBLE, "input": "4"},
    {"kind": "deduction", "program": DOUBLE, "input": "5"},
    {"kind": "abduction", "program": DOUBLE, "input": "3"},
    {"kind": "induction", "program": DOUBLE, "inputs": ["1", "2", "3", "4"]},
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_ready_answers_are_graded_as_in_training_and_scored_by_kind(tmp_path):
    # An expression is no answer to deduction, and any input that gives the output is one to abduction.
    given = ["8", "5 + 5", "3.0", "def f(y): return y + y"]
    answers = write(tmp_path / "answers.jsonl", [{"id": n, "answer": text} for n, text in enumerate(given)])
    scores = azr.evaluate(None, f"tasks={write(tmp_path / 'tasks.jsonl', TASKS)}", answers=answers)
    assert [(score.suite, score.n, score.pass_at[1]) for score in scores] == [
        ("tasks", 4, 75),
        ("tasks:deduction", 2, 50),
        ("tasks:abduction", 1, 100),
        ("tasks:induction", 1, 100),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([TASKS[0], TASKS[0] | {"input": "None"}], r"line 2 is not a valid deduction task \(error\)"),
        ([TASKS[0] | {"kind": "lottery"}], "A kind of your own must be in selfplay.kinds"),
        ([], "holds no task"),
    ],
)
def test_a_file_that_cannot_be_scored_whole_is_refused(tmp_path, rows, message):
    with pytest.raises(azr.AzrError, match=message):
        azr.evaluate("unfetched", f"tasks={write(tmp_path / 'tasks.jsonl', rows)}")


def ask(tiny, entry, settings, reply):
    """The prompts that a suite sends, and its scores if every response is `reply`."""
    config = config_file.build({"model": "m", **settings})
    [loaded] = load_suites([entry], config)
    tokenizer = Tokenizer(tiny)
    prompts = []

    async def sample(request):
        prompts.append(tokenizer.decode(request.prompt))
        return [Completion(tokenizer.encode_now(reply), [], [], False)]

    async def score():
        answers = await Answerer(config, tokenizer, 4096, sample).answer(loaded)
        return (await grade_suite(loaded, answers, config.sandbox)).score()

    return prompts, trio.run(score).pass_at[1]


@pytest.mark.parametrize(
    ("style", "reply"), [("compact", " 8\nassert"), ("reasoning", "So.</think><answer>8</answer>")]
)
def test_tasks_are_asked_with_the_runs_own_templates(tiny, tmp_path, style, reply):
    (tmp_path / "deduction.solve.jinja").write_text("Mine: f({{ task.inputs[0] }})")
    file = write(tmp_path / "tasks.jsonl", TASKS[:2])
    settings = {"selfplay.style": style, "selfplay.prompts": tmp_path, "selfplay.kinds": ["abduction"]}
    prompts, percent = ask(tiny, f"tasks={file}", settings, reply)
    assert all("Mine: f(" in prompt for prompt in prompts)
    assert percent == 50


@pytest.mark.parametrize(
    ("suite", "ending", "reply"),
    [("cruxeval-o", "assert f(4) ==", " 8\n```"), ("cruxeval-i", "8 == f(", "4)\n")],
)
def test_in_the_compact_style_cruxeval_is_a_script_to_continue(tiny, tmp_path, suite, ending, reply):
    file = write(tmp_path / "rows.jsonl", [{"id": "a", "code": DOUBLE, "input": "4", "output": "8"}])
    [prompt], percent = ask(tiny, f"{suite}={file}", {"selfplay.style": "compact"}, reply)
    assert prompt.startswith("```python")
    assert prompt.endswith(ending)
    assert percent == 100
