"""The judge on the real sandbox. The expected results in verifier.jsonl are model-labelled."""

import ast
import json
from pathlib import Path

import pytest
import trio

import sandbox
from engine.selfplay.judge import Judge, Reason, Rejected

TESTS = Path(__file__).parents[1]
CRUXEVAL = TESTS.parents[1] / "shared/data/eval/cruxeval.jsonl"


@pytest.fixture
async def box():
    async with sandbox.open_sandbox(sandbox.Settings(cpu_seconds=0.6)) as box:
        yield box


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def verdict(judge, case):
    program, inputs = case["program"], case.get("inputs") or [case["input"]]
    try:
        outputs = await judge.outputs(program, inputs)
    except Rejected:
        return {"valid": False}
    answer, half = case.get("answer"), len(inputs) // 2
    if answer is None:
        correct = None
    elif case["kind"] == "deduction":
        correct = judge.matches(answer, outputs[0])
    elif case["kind"] == "abduction":
        correct = judge.is_data(program, answer) and await judge.reproduces(program, [answer], outputs)
    else:
        correct = await judge.reproduces(answer, inputs[half:], outputs[half:])
    return {"valid": True, "output": outputs[0], "correct": correct}


async def test_verifier_cases(box):
    for case in lines(TESTS / "sandbox/verifier.jsonl"):
        assert case["expect"].items() <= (await verdict(Judge(box), case)).items(), case["why"]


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
