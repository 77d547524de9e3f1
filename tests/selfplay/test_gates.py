"""Tasks that must not be valid, and right answers that must not be refused."""

from random import Random

import pytest

import azr
from engine.selfplay.redraw import _VOCABULARY

# Each hangs on the order of a set of the words in x, of which the first two are equally long.
ORDERED = [
    "list(set(x))",
    "list({*x})[0]",
    "''.join(frozenset(x))",
    "set(x).pop()",
    "max(set(x), key=x.count)",
    "next(iter({word for word in x})) == x[0]",
    "list(dict.fromkeys(set(x)))[-1]",
    "[*(dict.fromkeys(x).keys() - [''])]",
    "list(set(x)).index(x[1]) % 2",
    "str(set(x))",
    "[pair for pair in dict.fromkeys(x).items() | set()][0]",
    "sorted(set(x[:2]), key=len)",
    "hash(x[0]) % 2",
    "x[0].__hash__() > 0",
    "list(eval('se' + 't')(x))",
]
HARMLESS = [
    "sorted(set(x))",
    "len(set(x))",
    "set(x) - {'fig'}",
    "sum(len(word) for word in set(x))",
    "[word for word in x if word in {'fig', 'pear'}]",
    "list({len(word) for word in x})",
    "hash(x[0]) == hash(x[2])",
    "len({id(word) for word in [x, x]})",
]


def deduction(body, arguments="1", imports="", **more):
    program = f"{imports}\ndef f(x):\n    return {body}"
    return {"kind": "deduction", "program": program, "input": arguments, **more}


def verdicts(field, lines, **settings):
    overrides = {f"sandbox.{key}": value for key, value in settings.items()}
    return [getattr(result, field) for result in azr.check(lines, overrides)]


def test_under_one_percent_of_tasks_that_hang_on_an_order_are_valid():
    rng = Random(0)
    words = [word for word in _VOCABULARY if len(word) == 5]
    tasks = [deduction(body, repr(rng.sample(words, rng.randint(2, 4)))) for body in ORDERED * 20]
    reasons = verdicts("reason", tasks)
    assert len(reasons) == 300
    assert reasons.count("nondeterministic") >= 297


def test_harmless_sets_stay_valid():
    assert all(verdicts("valid", [deduction(body, "['pear', 'fig', 'pear']") for body in HARMLESS]))


@pytest.mark.parametrize("namespaces", [True, False])
def test_no_route_leads_to_a_clock_or_to_randomness(namespaces):
    load = "typing.sys.modules['builtins'].__import__"
    reached = [
        "queue.threading._time() > 0",
        "typing.sys.modules['time'].gmtime().tm_year",
        "typing.sys.modules['time'].strftime('%Y')",
        "typing.sys.modules['time'].process_time_ns() >= 0",
        f"{load}('datetime').date.today().year",
        f"{load}('datetime').datetime.now().year",
        "statistics.NormalDist().samples(1)[0] < 99",
        "statistics.random.Random().randrange(10 ** 6) > 0",
        "statistics.random.SystemRandom().random() > 0",
        "len(contextlib.os.urandom(1))",
    ]
    harmless = ["statistics.mean([1, 2])", "queue.Queue().qsize()", "typing.sys.modules['time'].gmtime(0)[0]"]
    imports = "import contextlib, queue, statistics, typing"
    tasks = [deduction(body, imports=imports) for body in reached + harmless]
    expected = [False] * len(reached) + [True] * len(harmless)
    assert verdicts("valid", tasks, namespaces=namespaces) == expected


def test_an_extra_module_may_draw_from_a_seed_or_for_itself():
    tasks = [
        deduction("random.Random(x).randrange(9)", imports="import random"),
        deduction("random.random() < 2", imports="import random"),
        deduction("(sympy.Symbol('a', positive=True) + x).is_positive", imports="import sympy"),
    ]
    assert verdicts("valid", tasks, extra_modules=["random", "sympy"]) == [True, False, True]


def test_under_landlock_alone_a_task_sees_no_path_and_modules_still_load(tmp_path):
    seen = f"[os.path.exists({str(tmp_path)!r}), os.path.exists(os.__file__)]"
    tasks = [
        deduction(seen, imports="from contextlib import os"),
        deduction("len('é'.encode('utf-16'))"),
        deduction("int(numpy.fft.fft([1, x])[0].real)", imports="import numpy"),
        deduction("'é'.encode('no such codec')"),
    ]
    outputs = verdicts("output", tasks, namespaces=False, extra_modules=["numpy"])
    assert outputs == ["[False, False]", "4", "2", None]


@pytest.mark.parametrize(
    ("program", "inputs", "valid"),
    [
        ("", ["1", "2", "1", "3"], True),
        ("", ["1", "'a'", "0x1", '"a"'], False),
        ("", ["1", "2", "3", "4, 5"], False),
        ("", ["0 + 1", "2", "1", "2"], False),
        ("", ["1", "2", "3", "f(4)"], False),
        ("class Box(int): pass", ["1", "2", "3", "Box(4)"], False),
        ("class deque(list): pass", ["1", "2", "3", "deque([4])"], False),
        ("from collections import deque", ["1", "2", "3", "deque([4])"], True),
    ],
)
def test_induction_inputs_are_the_same_to_any_function_and_not_all_shown(program, inputs, valid):
    answer = "def f(y): return y * 2"
    line = {"kind": "induction", "program": f"{program}\ndef f(x, *_): return x * 2", "inputs": inputs}
    [result] = azr.check([line | {"answer": answer}])
    assert (result.valid, result.correct) == (valid, valid or None)


def test_right_answers_in_pythons_own_notation_pass():
    outputs = {
        "defaultdict(lambda: 0, {1: 2})": [
            "defaultdict(<function f.<locals>.<lambda> at 0x7f3a>, {1: 2})",
            "defaultdict(lambda: 0, {1: 2})",
            "collections.defaultdict(collections.deque, {1: 2})",
        ],
        "defaultdict(int)": ["defaultdict(int)", "dict()"],
        "Counter('aa')": ["collections.Counter({'a': 2})", "Counter(a=2)"],
        "{1, 2}": ["set([1, 2])", "frozenset((2, 1))"],
        "[range(5), complex(1, 1e999), -1e999]": ["[range(5), (1+infj), -math.inf]"],
        "Fraction(1, 3)": ["fractions.Fraction('1/3')"],
    }
    imports = "from collections import *\nfrom fractions import Fraction"
    lines = [deduction(body, "1", imports, answer=answer) for body in outputs for answer in outputs[body]]
    enum = "import enum\nclass C(enum.Enum):\n    R = 1\nclass Box:\n    R = C.R\ndef f(c): return str(c)"
    for answer in ("C.R", "<C.R: 1>", "C['R']"):
        lines.append({"kind": "abduction", "program": enum, "input": "C(1)", "answer": answer})
    missing = {"kind": "abduction", "program": "def f(d): return d[1]", "input": "[0, 0]"}
    lines.append(missing | {"answer": "defaultdict(<class 'int'>, {})"})
    error = {"kind": "error", "program": "def f(x): return {}[x]", "input": "1"}
    for answer in ("KeyError(1)", "<class 'KeyError'>", "`KeyError`", "builtins.KeyError: no ValueError"):
        lines.append(error | {"answer": answer})
    wrong = [
        {"kind": "abduction", "program": enum, "input": "C(1)", "answer": "Box.R"},
        error | {"answer": "KeyError or ValueError"},
        deduction("{1, 2}", answer="set([1, 2, 2])"),
    ]
    assert verdicts("correct", lines + wrong) == [True] * len(lines) + [False] * len(wrong)
