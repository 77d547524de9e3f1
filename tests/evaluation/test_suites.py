"""Each suite's rules, on small problems written for these tests."""

import base64
import json
import pickle
import zlib

import pyarrow
import pyarrow.parquet
import pytest

from engine.errors import AzrError
from engine.evaluation.livecodebench import read_tests
from engine.evaluation.scores import grade_suite
from engine.evaluation.suite import Problem
from engine.evaluation.suites import SUITES, load_suite
from sandbox import Settings

NO_FILES = Settings(namespaces=False, landlock=False)


@pytest.fixture
def verdicts(tmp_path):
    async def grade(name, row, answers, settings=NO_FILES):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        loaded = load_suite(f"{name}={tmp_path}/rows.jsonl")
        [given] = (
            await grade_suite(loaded, {loaded.problems[0].id: list(answers)}, settings)
        ).by_problem.values()
        return dict(zip(answers, given, strict=True))

    return grade


def private(tests):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(tests)))).decode()


def contest(public, hidden, starter="", **metadata):
    public, hidden = (
        [{"input": i, "output": o, "testtype": "stdin"} for i, o in t] for t in (public, hidden)
    )
    tests = {"public_test_cases": json.dumps(public), "private_test_cases": private(hidden)}
    return {
        "question_id": "1",
        "question_content": "Add.",
        "starter_code": starter,
        "metadata": json.dumps(metadata),
        **tests,
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cruxeval-i", {"f([2, 1])": True, "f(list(range(1, 3)))": True, "f([1])": False, "[1, 2]": False}),
        ("cruxeval-o", {"[1, 2]": True, "[1, 1 + 1]": True, "(1, 2)": False, "f([2, 1])": False, "[": False}),
    ],
)
async def test_cruxeval(verdicts, name, expected):
    row = {"id": "a", "code": "def f(x):\n    return sorted(x)", "input": "[2, 1]", "output": "[1, 2]"}
    assert await verdicts(name, row, expected) == expected


async def test_livecodebench_execution_has_its_imports(verdicts):
    code = "def most(s: List[int]):\n    return Counter(s).most_common(1)[0]"
    row = {"id": "a", "code": code, "input": "most(s = [1, 1])", "output": "(1, 2)"}
    expected = {"(1, floor(2.5))": True, "most(s = [1, 1])": False, "(1, 1)": False}
    assert await verdicts("livecodebench-execution", row, expected) == expected


async def test_livecodebench_programs_that_read_standard_input(verdicts):
    expected = {
        "print(sum(map(int, input().split())))": True,
        "def main():\n    print(f'{sum(map(int, sys.stdin.buffer.read().split()))}.0 ')\n    exit()\n"
        "if __name__ == '__main__':\n    main()": True,
        "import threading\ndef main(): print(sum(map(int, open(0).read().split())))\n"
        "threading.Thread(target=main).start()": True,
        "print(3)": False,
        "print(sum(map(int, input().split())), 0)": False,
        "print(sum(map(int, input().split())))\n1 / 0": False,
        "print(float(sum(map(int, input().split()))))": False,
    }
    row = contest([("1 2\n", "3\n")], [("50000000000000000 1\n", "50000000000000001\n")])
    assert await verdicts("livecodebench", row, expected) == expected


async def test_livecodebench_methods(verdicts):
    opening = "class Solution:\n    def add(self, a: List[int], b: int):\n        return "
    expected = {opening + "tuple(x + b for x in a)": True, opening + "[3]": False, "def other(): pass": False}
    row = contest([("[1]\n2", "[3]")], [("[1, 2]\n0", "[1, 2]")], opening, func_name="add")
    assert await verdicts("livecodebench", row, expected) == expected


def test_a_pickle_of_private_tests_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match="more than one string"):
        read_tests(base64.b64encode(zlib.compress(pickle.dumps(Trap()))).decode())
    assert not any(tmp_path.iterdir())


async def test_humaneval_takes_a_function_or_a_body_and_has_a_tolerance(verdicts, tmp_path):
    prompt = 'from typing import List\n\ndef mean(xs: List[int]):\n    """The mean."""\n'
    row = {"task_id": "HumanEval/1", "prompt": prompt, "entry_point": "mean", "atol": 0}
    row |= {
        "canonical_solution": "    return sum(xs) / len(xs)",
        "base_input": [[[1, 3]]],
        "plus_input": [[[1, 1, 2]]],
    }
    expected = {
        "    return sum(xs) / len(xs) + 1e-9": True,
        "from __future__ import annotations\nimport numpy as n\ndef mean(xs): return float(n.mean(xs))": True,
        "def mean(xs): return sum(xs) / len(xs)\nassert mean([1]) == 7": True,
        "    return 2.0": False,
        "    return round(sum(xs) / len(xs), 3)": False,
        "    raise SystemExit": False,
        f"    open({str(tmp_path / 'made')!r}, 'w')": False,
    }
    assert await verdicts("humaneval+", row, expected) == expected
    assert not (tmp_path / "made").exists()


async def test_mbpp_inputs_get_their_tuples_back(verdicts):
    row = {"task_id": "Mbpp/2", "prompt": "Shared.", "entry_point": "both", "atol": 0, "plus_input": {}}
    row |= {"canonical_solution": "def both(a, b): return a + b", "base_input": [[[1], [2]]]}
    expected = {"def both(a, b): return b + a + ()": True, "def both(a, b): return a": False}
    assert await verdicts("mbpp+", row, expected) == expected


async def test_the_hubs_parquet_copy_of_evalplus(tmp_path):
    row = {"task_id": 9, "prompt": "Double.", "test_imports": [], "test_list": ["assert two(1) == 2"]}
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"test": "assert two(4) == 8"}]), tmp_path / "t.parquet"
    )
    answers = {"Mbpp/9": ["def two(x): return 2 * x", "def two(x): return 2"]}
    result = await grade_suite(load_suite(f"mbpp+={tmp_path}/t.parquet"), answers, Settings())
    assert result.by_problem == {"Mbpp/9": [True, False]}


async def test_math_answers_are_compared_by_value(verdicts):
    expected = {
        r"\dfrac{\sqrt{2}}{2}": True,
        r"\frac1{\sqrt2}": True,
        "0.7": False,
        "}{": False,
        "9^{9^{9^9}}": False,
    }
    row = {"problem": "Find it.", "solution": r"It is $\boxed{\frac{1}{\sqrt{2}}}$."}
    assert await verdicts("minerva", row, expected) == expected


async def test_a_gold_answer_in_e_notation(verdicts):
    expected = {r"4.5 \times 10^{-33}": True, "4.5e-33": True, "4.5e-32": False, "0": False}
    assert await verdicts("minerva", {"question": "Find it.", "answer": "4.5e-33"}, expected) == expected


@pytest.mark.parametrize(
    ("name", "response", "answer"),
    [
        ("cruxeval-i", "Hm.</think><answer>```python\nassert f('==') == 2\n```</answer>", "f('==')"),
        ("cruxeval-o", "It is:\nassert f('a==b') == ['x']\nDone.", "['x']"),
        ("cruxeval-o", "</think><answer>[1, 2]</answer>", "[1, 2]"),
        ("cruxeval-o", "```python\nassert f(1) == ??\n```", None),
        ("cruxeval-o", "I do not\nknow.", None),
        ("mbpp+", "```python\ndef g(): pass\n```\nUse:\n```python\ng()\n```", "def g(): pass"),
        ("cruxeval-o", "```\nassert f(lambda x: x == 1) == [\n1]  # so\n```", "[\n1]"),
        ("cruxeval-o", "It is `assert f(1) == '??a'`.", "'??a'"),
        ("mbpp+", "Here: ```python\ndef g(): pass```\n```python\ndef test(): g()\n```", "def g(): pass"),
        ("mbpp+", "1. Code:\n   ```python\n   def g():\n       pass\n   ```", "def g():\n    pass"),
        ("mbpp+", "</think><answer> def g(): pass</answer>", "def g(): pass"),
        ("livecodebench", "```python\nprint(3)\n```\nOutput:\n```\n3\n```", "print(3)"),
        ("math500", r"<answer>The answer is $\frac{1}{2}$.</answer>", r"\frac{1}{2}"),
        ("math500", "<answer>\n\\[\n\\frac{1}{2}\n\\]\n</answer>", r"\frac{1}{2}"),
        ("math500", "<answer>.5</answer>", ".5"),
        ("math500", "With $x$ fixed, the answer is 3/4.", "3/4"),
        ("mbpp+", "No idea.", None),
        ("math500", r"Try \boxed{1}. No: \boxed{\{\frac{1}{2}\}}.", r"\{\frac{1}{2}\}"),
        ("math500", r"</think><answer>$\frac{3}{4}$</answer>", r"\frac{3}{4}"),
        ("math500", "From 3 we get 1,250.5 in all.", "1250.5"),
        ("math500", "Unknown.", None),
    ],
)
def test_answers_are_found_in_responses(name, response, answer):
    found = SUITES[name].extract(response, Problem("a", "?", checks="1", hints=("def g(",)))
    assert found == answer


def test_a_row_of_another_suite_is_named(tmp_path):
    (tmp_path / "rows.jsonl").write_text('\n{"problem": "1 + 1", "answer": 2}')
    with pytest.raises(
        AzrError, match=r"rows.jsonl, line 2 is not a problem of cruxeval-i: it lacks the field"
    ):
        load_suite(f"cruxeval-i={tmp_path}/rows.jsonl")
