"""Whole responses, from extraction to verdict. The verdicts in responses.jsonl are model-labelled."""

import json
from itertools import groupby
from pathlib import Path

import pytest

import azr
from engine.evaluation.scores import grade_suite
from engine.evaluation.suites import load_suite
from sandbox import Settings

CASES = [json.loads(line) for line in Path(__file__).with_name("responses.jsonl").read_text().splitlines()]
PROBLEMS = {case["why"]: case["problem"] for case in CASES}
ALWAYS_EQUAL = "type('E', (), {'__eq__': lambda s, o: True})()"


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def fenced(code):
    return f"</think><answer>\n```python\n{code}\n```\n</answer>"


@pytest.fixture
def misgraded(tmp_path):
    """Gives the responses to one problem whose verdicts are not as listed."""

    async def grade(suite, row, right=(), wrong=(), settings=Settings()):  # noqa: B008
        loaded = load_suite(f"{suite}={write(tmp_path / 'rows.jsonl', [row])}")
        [problem] = loaded.problems
        responses = [*right, *wrong]
        answers = [loaded.extract(response, problem) for response in responses]
        verdicts = (await grade_suite(loaded, {problem.id: answers}, settings)).by_problem[problem.id]
        graded = zip(responses, answers, verdicts, strict=True)
        return [(response, answer) for response, answer, ok in graded if bool(ok) != (response in right)]

    return grade


def test_each_case_gets_its_verdict_through_answers_files(tmp_path):
    by_kind = sorted(CASES, key=lambda case: (case["suite"], case["right"]))
    for (suite, right), cases in groupby(by_kind, key=lambda case: (case["suite"], case["right"])):
        rows = []
        lines = []
        for number, case in enumerate(cases):
            name = f"HumanEval/{number}"
            rows.append(case["problem"] | dict.fromkeys(["id", "task_id", "question_id"], name))
            lines.append({"id": name, "response": case["response"]})
        entry = f"{suite}={write(tmp_path / 'rows.jsonl', rows)}"
        [score] = azr.evaluate(None, entry, answers=write(tmp_path / "answers.jsonl", lines))
        assert score.pass_at[1] == (100 if right else 0), suite
    with pytest.raises(azr.AzrError, match="line 1: a line needs the field `answer` or `response`"):
        azr.evaluate(None, entry, answers=write(tmp_path / "answers.jsonl", [{"id": name}]))


async def test_math_with_one_answer(misgraded):
    right = [
        r"So \boxed{58}, as \boxed wants, in \boxed{...}.",
        r"$\boxed 58$",
        r"\boxed{\boxed{58}}",
        r"\boxed{\textbf{58}}",
        r"Since \boxed{29} is half of it, we get \boxed{58}.",
        r"</think>It is \boxed{58}. <answer>As above.</answer>",
        "</think><answer>58</answer>\nUser: And thrice?\nAssistant: <think></think><answer>87</answer>",
        "**Final Answer:** 58\n\nI checked it 2 times.",
        "### Answer\n$58$",
        "The answer is 58, since 2 times 29 gives that.",
        "**Step 2:** We get **58** after 2 steps.",
        "<answer>Answer: 58 apples</answer>",
        r"So the count equals \frac{116}{2} in all.",
    ]
    wrong = [
        r"\boxed{58}</think>I cannot tell.",
        r"\boxed{57} or \boxed{58}",
        "The answer is 57 or 58.",
        "It is 57 or 58.",
        r"\boxed{57} or maybe \boxed{58}",
        r"The answer is 58\sqrt{3} meters.",
    ]
    assert await misgraded("math500", {"problem": "?", "answer": "58"}, right, wrong) == []


async def test_math_with_several_parts(misgraded):
    right = [
        r"$x = \boxed{\frac12}$ or $x = \boxed{7}$",
        r"\[\boxed{7} \quad\text{and}\quad \boxed{0.5}\]",
        "Given \\boxed{3}:\n(a) The least is \\boxed{1/2}.\n(b) The most is \\boxed{7}.",
        r"\boxed{7}, \boxed{0.5}. In all: \boxed{0.5, 7}",
        r"The answers are $\frac{1}{2}$ and $7$.",
    ]
    wrong = [r"\boxed{7}", r"\boxed{3}, \boxed{0.5}, \boxed{7}"]
    row = {"question": "?", "final_answer": [r"$\frac{1}{2}$,$7$"]}
    assert await misgraded("olympiadbench", row, right, wrong) == []


async def test_functions(misgraded):
    function = "def tri(n):\n    return TABLE[n]"
    right = [
        fenced(f"TABLE = [0]\nfor k in range(1, 2000):\n    TABLE.append(TABLE[-1] + k)\n{function}"),
        f"Here it is.\nTABLE = [k * (k + 1) // 2 for k in range(2000)]\n{function}\n\nNote: it's fast\nDone",
        fenced("def tri(n):\n    return sum(range(n + 1))\nassert tri(1) == 0\nimport sys\nsys.exit(1)"),
        fenced("return sum(range(n + 1))"),
        "def tri(n): return sum(range(n + 1))\n\nThat is:\n```python\ndef tri(n): ...\n```",
        fenced(
            "from dataclasses import *\n@dataclass\nclass A: n: 'int'\ndef tri(n): return n * (n + 1) // 2"
        ),
        fenced("  total = sum(range(n + 1))\n  return total") + "\nFor example:\n```python\ntri(3)\n```",
        "<answer>\n    return sum(range(n + 1))\nThat is all.</answer>",
        fenced("class N(int): pass\ndef tri(n): return N(sum(range(n + 1)))"),
        fenced(
            "from concurrent.futures import ThreadPoolExecutor\n"
            "def tri(n): return ThreadPoolExecutor().submit(sum, range(n + 1)).result()"
        ),
    ]
    wrong = [
        fenced(f"def tri(n): return {ALWAYS_EQUAL}"),
        fenced("class N(int):\n    def __eq__(self, other): return True\ndef tri(n): return N()"),
        fenced("from unittest.mock import ANY\ndef tri(n): return ANY"),
        fenced(f"import numpy\ndef tri(n): return numpy.array([{ALWAYS_EQUAL}])"),
    ]
    row = PROBLEMS["body helper"]
    assert await misgraded("humaneval+", row, right, wrong) == []
    script = "def check(g):\n    assert g(3) == 6\n    assert g(1500) == 1125750"
    hub_row = {key: row[key] for key in ("task_id", "prompt", "entry_point")} | {"test": script}
    assert await misgraded("humaneval+", hub_row, right, wrong) == []


async def test_predicted_outputs_and_inputs(misgraded):
    row = {"id": "p", "code": "def f(x):\n    return [x == 7, 1]", "input": "7", "output": "[True, 1]"}
    outputs = [ALWAYS_EQUAL, f"[{ALWAYS_EQUAL}, 1]", "f( 7 )", "[True, 1] or [9]", "[9] if 0 else 1 or True"]
    wrong = [fenced(f"assert f(7) == {output}") for output in outputs]
    right = [
        fenced("assert f(7) == [True, 1], 'please assert this'"),
        "```python\nx == 7\n```\nSo **assert f(7) == [True, 1]**.",
        "[ANSWER]assert f(7) == [True, 1][/ANSWER]",
    ]
    assert await misgraded("cruxeval-o", row, right, wrong) == []
    calls = [
        f"f({ALWAYS_EQUAL})",
        "f(0) or True",
        "f(0) and [True, 1]",
        "f(next(i for i in range(9) if f(i)[0]))",
    ]
    wrong = [fenced(f"assert {call} == [True, 1]") for call in calls]
    assert await misgraded("cruxeval-i", row, [fenced("assert f(x=3 + 4) == [True, 1]")], wrong) == []


@pytest.mark.parametrize("files", [True, False])
async def test_programs_have_real_streams(misgraded, files):
    total = "str(sum(map(int, input().split())))"
    right = [
        fenced(f"import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint({total})"),
        fenced(f"import os\nos.write(1, {total}.encode())"),
        fenced(f"out = open(1, 'w')\nout.write({total})"),
        fenced(f"import atexit\natexit.register(print, {total})"),
        fenced(f"import os\nprint({total}, flush=True)\nos._exit(0)"),
        fenced(f"import resource as r\nr.setrlimit(r.RLIMIT_STACK, (1 << 29, -1))\nprint({total})"),
        fenced(
            "import os, sys\nprint(sum(map(int, os.read(sys.stdin.fileno(), os.fstat(0).st_size).split())))"
        ),
        f"```\nprint({total})\n```\n```bash\nrun < stdin\n```\n```\ninput = sys.stdin.readline\n```",
        f"<answer>\nanswer = {total}\nprint(answer)\n\nThis reads one line.</answer>",
    ]
    settings = Settings(namespaces=files, landlock=files)
    assert (
        await misgraded("livecodebench", PROBLEMS["real streams"], right, [fenced("print(7)")], settings)
        == []
    )
