"""The measures of a collapse, and the remedies for it, with the real sandbox and a scripted model."""

import ast
from random import Random

import pytest

from engine.errors import AzrError
from engine.selfplay.buffer import Buffer
from engine.selfplay.input_use import ignores_input
from engine.selfplay.kinds import KINDS
from engine.selfplay.reasons import Reason
from engine.selfplay.redraw import redraw
from engine.selfplay.structure import structure
from engine.selfplay.task import Task
from tests.scripted import EMPTY, REVERSER, tagged, triplet

DEDUCTION = KINDS["deduction"]
PROGRAM = "def f(xs):\n    total = sum(xs)\n    return total + 1"


@pytest.mark.parametrize(
    "same",
    [
        "def f(items):\n    answer = sum(items)\n    return answer + -2.5",
        "def f(max: list):\n    'Adds.'\n    len = sum(max)  # all\n    print(len)\n    return len + [1, 2]",
    ],
)
def test_names_constants_and_idle_lines_make_no_new_structure(same):
    assert structure(same) == structure(PROGRAM)


def test_operators_built_ins_and_methods_do():
    edits = [("+", "*"), ("sum", "max"), ("sum(xs)", "xs.pop()"), ("sum(xs)", "xs.copy()"), ("1", "total")]
    programs = [PROGRAM, "def f(:", *(PROGRAM.replace(*edit) for edit in edits)]
    assert len(set(map(structure, programs))) == len(programs)


@pytest.mark.parametrize(
    ("program", "arguments", "expected"),
    [
        ("def f(x): return 3", "'fresh'", True),
        ("def f(): return 3", "", True),
        ("def f(x):\n    x = 5\n    return x", "1", True),
        ("def f(x): return x * 0 + len([x])", "4", True),
        ("def f(x):\n    first = x[0]\n    return 'a'", "[1, 2]", True),
        ("y = 2\ndef f(x): return y", "y", True),
        ("def f(x, y=0): return 7", "{}, y=None", True),
        ("def f(x): return x * 0", "4", True),
        ("y = 2\ndef f(a, b): return a", "y, 3", False),
        ("def f(x): return x.count('e')", "'dog'", False),
        ("def f(x): return x.isdigit()", "'dog'", False),
        ("def f(x): return 55 in x", "{1, 2}", False),
        ("def f(x): return x == 1234", "5", False),
        ("def f(x): return x > 100", "20", False),
        ("def f(x): return len(x)", "[]", False),
        ("def f(x): return len(x)", "{'a': 1}", False),
        ("def f(a, b): return a == b", "3, 3", False),
        ("def f(s): return s == s[::-1]", "'abc'", False),
        ("def f(x): return x == sorted(x)", "[1, 2, 3]", False),
        ("def f(x): return {'only': 1}[x]", "'only'", False),
        ("def f(x):\n    while x != 1: pass\n    return 0", "1", False),
    ],
)
async def test_a_program_ignores_its_input_if_no_other_input_changes_its_output(
    script, program, arguments, expected
):
    game, _ = script()
    task = await game.admit(DEDUCTION, Task(program, (arguments,)))
    assert await ignores_input(game.judge, DEDUCTION, task) == expected


@pytest.mark.parametrize(("inputs", "expected"), [(("1", "3"), True), (("1", "2"), False)])
async def test_an_induction_task_is_judged_on_its_own_inputs(script, inputs, expected):
    game, _ = script()
    task = await game.admit(KINDS["induction"], Task("def f(x): return x % 2", inputs))
    assert await ignores_input(game.judge, KINDS["induction"], task) == expected


@pytest.mark.parametrize(
    ("body", "reject", "reason"),
    [
        ("3", (), None),
        ("3", ("ignores_input",), Reason.IGNORES_INPUT),
        ("sorted(x)", ("ignores_input",), None),
        ("sorted(x)", ("returns_input",), Reason.RETURNS_INPUT),
        ("x[::-1]", ("ignores_input", "returns_input"), None),
    ],
)
async def test_the_optional_gates(script, body, reject, reason):
    game, _ = script([triplet(body, "[1, 2]")], reject=reject)
    proposal = await game.propose(DEDUCTION, EMPTY, 0, Random(0))
    assert (proposal.reason, proposal.task is None) == (reason, reason is not None)
    assert proposal.ignores_input == (body == "3")


@pytest.mark.parametrize(
    ("is_fixed", "body", "probes"), [(True, "x + 2", 2), (True, "x * 2", 8), (False, "x + 2", 8)]
)
async def test_a_repeat_with_a_fixed_reward_gets_only_the_probes_that_are_trained_on(
    script, is_fixed, body, probes
):
    game, _ = script([triplet(body, 1)], [tagged(3)] * probes, solver_samples=2, structure_limit=1)
    game.repeats_have_fixed_reward = is_fixed
    pool = Buffer(game.settings, [Task("def f(n):\n    return n + 5", ("1",), ("6",))])
    episode = await game.play(DEDUCTION, {"deduction": pool}, 0, Random(0))
    assert len(episode.solutions) == probes
    assert (episode.measured_rate() is None) == (episode.offer() is None) == (probes == 2)


@pytest.mark.parametrize("call", ["print(f(2, 3))  # 6", "f(2, 3)", "result = f(2, 3)"])
async def test_a_compact_proposer_goes_on_from_its_signature(script, call):
    game, prompts = script([f" a * b\n\n{call}\n```"], style="compact", signatures=("a, b",))
    proposal = await game.propose(DEDUCTION, EMPTY, 0, Random(0))
    assert prompts == ["```python\ndef f(a, b):\n    return"]
    assert proposal.task == Task("def f(a, b):\n    return a * b", ("2, 3",), ("6",))


async def test_a_reasoning_proposer_is_asked_for_its_signature(script):
    game, prompts = script([triplet("x", 1)], signatures=("grid",))
    assert (await game.propose(DEDUCTION, EMPTY, 0, Random(0))).task
    assert "def f(grid):" in prompts[0]


def test_redrawn_inputs_keep_their_types_and_their_keys():
    task = Task("", ("[1, 2, 3], 'Hello, you!', {'name': -4}, True", "1) + g(2"))
    drawn = [redraw(task, Random(seed)).inputs for seed in range(20)]
    assert len(set(drawn)) == 20
    for readable, unreadable in drawn:
        numbers, text, table, flag = ast.literal_eval(readable)
        assert {type(number) for number in numbers} == {int}
        assert (text.count(", "), text[-1], table["name"] < 0, flag) == (1, "!", True, True)
        assert unreadable == "1) + g(2"


async def test_a_proposal_that_a_redraw_would_break_keeps_its_own_input(script):
    game, _ = script([triplet("[7][x]", 0)], redraw_inputs=True)
    assert (await game.propose(DEDUCTION, EMPTY, 0, Random(0))).task.inputs == ("0",)


async def test_a_signature_must_fit_the_prompt(script):
    game, _ = script(style="compact", signatures=("x", "long" * 20), max_prompt_tokens=120)
    with pytest.raises(AzrError, match="max_prompt_tokens"):
        await game.prompter.check_limits(DEDUCTION)


async def test_a_task_from_the_buffer_is_redrawn_unless_that_breaks_it(script):
    picky = Task("def f(s):\n    return {'ab': 1}[s]", ("'ab'",), ("1",))
    game, _ = script([""], [""], [""], [""], redraw_inputs=True)
    varied = (await game.play(DEDUCTION, {"deduction": [REVERSER]}, 0, Random(0))).attempted
    assert varied.inputs != REVERSER.inputs
    assert varied.outputs == (varied.inputs[0][::-1],)
    assert (await game.play(DEDUCTION, {"deduction": [picky]}, 0, Random(0))).attempted == picky


@pytest.mark.parametrize(
    ("kind", "task", "replies"),
    [
        ("deduction", REVERSER, [" 'ba'", " 'ab'", " s[::-1]"]),
        ("abduction", REVERSER, ["'ab')", "'ba')", "7)"]),
        ("induction", KINDS["induction"].identity, ["x): return x", "x): return 1", "x, y): return x"]),
    ],
)
@pytest.mark.parametrize("must_run", [True, False])
async def test_an_answer_that_does_not_run_can_count_as_malformed(script, kind, task, replies, must_run):
    game, _ = script(replies, style="compact", answers_must_run=must_run)
    solutions = await game.solve(KINDS[kind], task, 3, 0, Random(0))
    assert [solution.correct for solution in solutions] == [True, False, None if must_run else False]
