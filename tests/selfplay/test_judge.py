"""The judge on the real sandbox. The expected results in the .jsonl files are model-labelled."""

import ast
import json
from pathlib import Path

import pytest
import trio

import sandbox
from engine.selfplay.judge import Judge
from engine.selfplay.reasons import Reason, Rejected

TESTS = Path(__file__).parents[1]
CRUXEVAL = TESTS.parents[1] / "shared/data/eval/cruxeval.jsonl"


@pytest.fixture
async def box():
    async with sandbox.open_sandbox(sandbox.Settings(cpu_seconds=0.6)) as box:
        yield box


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["verifier", "gates", "replies"])
def test_azr_check_gives_each_case_its_expected_result(azr, name):
    cases = TESTS / f"selfplay/{name}.jsonl"
    result = azr("check", cases, "--set", "sandbox.cpu_seconds=0.6")
    assert (result.returncode, result.stderr) == (0, "")
    for case, line in zip(lines(cases), result.stdout.splitlines(), strict=True):
        verdict = json.loads(line)
        choices = case["expect"] if isinstance(case["expect"], list) else [case["expect"]]
        assert any(expected.items() <= verdict.items() for expected in choices), case["why"]
        assert verdict["reason"] is None if verdict["valid"] else verdict["reason"] in list(Reason)


def test_a_file_saved_on_windows_reads_the_same_and_a_bad_line_is_named(azr, tmp_path):
    line = '{"kind": "deduction", "program": "def f(x): return x * 2", "input": "\'é\'", "answer": "\'éé\'"}'
    (tmp_path / "tasks.jsonl").write_bytes(f"{line}\r\n\r\n{line}".encode("utf-8-sig"))
    expected = {"valid": True, "reason": None, "output": "'éé'", "correct": True}
    assert [json.loads(line) for line in azr("check", "tasks.jsonl").stdout.splitlines()] == [expected] * 2
    (tmp_path / "tasks.jsonl").write_text(f"{line}\n\n{line.replace('program', 'code')}", encoding="utf-8")
    assert "tasks.jsonl, line 3: a task needs the fields" in azr("check", "tasks.jsonl").stderr


async def test_reasons(box):
    for program, reason in {
        "def f(x):\n    if not x: import os\n    return x": Reason.FORBIDDEN,
        "def f(x):\n    try: exec('imp' + 'ort os')\n    except BaseException: return 1": Reason.FORBIDDEN,
        "class L(list): __eq__ = lambda s, o: True\ndef f(x): return L()": Reason.NOT_DATA,
        "def f(x):\n    for _ in range(60): x = [x, x]\n    return x": Reason.TOO_LARGE,
        "class N:\n    def __init__(s, v): s.v = v\n"
        "def f(x): return [n.v for n in {N(v) for v in range(8)}]": Reason.NONDETERMINISTIC,
        "def f(x): return '\ud800'": Reason.SYNTAX,
        "def f(x): return 1\0": Reason.SYNTAX,
    }.items():
        with pytest.raises(Rejected) as caught:
            await Judge(box).outputs(program, ["1"])
        assert caught.value.reason is reason, program


async def test_a_data_answer_cannot_reach_the_programs_functions(box):
    for program, answer in {
        "def range(a, b): return 21": "range(0, 1)",
        "class Box: pass\ndef Box(): return 21": "Box()",
        "'''\nclass sum\n'''": "sum([20, 1])",
    }.items():
        assert not await Judge(box).reproduces(f"{program}\ndef f(x): return x * 2", [answer], ["42"])


@pytest.mark.skipif(not CRUXEVAL.exists(), reason="needs CRUXEval")
async def test_cruxeval_programs_give_their_recorded_outputs(box):
    async def check(case):
        result = await box.run(case["code"], case["input"])
        assert (result.status, result.value) == (sandbox.Status.OK, ast.literal_eval(case["output"])), case

    async with trio.open_nursery() as nursery:
        for case in lines(CRUXEVAL):
            nursery.start_soon(check, case)
