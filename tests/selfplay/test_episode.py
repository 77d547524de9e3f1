"""Whole episodes with the real sandbox and a scripted model."""

from random import Random

import pytest
from msgspec.structs import replace

from azr import Form, whole_line
from engine.config import Config
from engine.errors import AzrError
from engine.selfplay.batches import Scorer
from engine.selfplay.kinds import KINDS
from engine.selfplay.reasons import Reason
from engine.selfplay.seeding import seed_buffers
from engine.selfplay.task import IDENTITY, Task
from tests.scripted import EMPTY, REVERSER, tagged, triplet


async def rewards(game, episode):
    scorer, kind = Scorer(Config("none", selfplay=game.settings)), KINDS["deduction"]
    proposer = await scorer.proposer(kind, [episode], [True], [])
    solver = await scorer.solver(kind, [episode])
    return proposer.rewards + solver.rewards


@pytest.mark.parametrize(
    ("body", "gold", "guesses", "expected"),
    [
        ("(x - 7) ** 2", 12, [12, 2, 12, 0, 2, 12, 5, 12], [0.25, 1]),
        ("x % 5", 3, [4, 3, 8, 13, 10, 18, 23, -7], [0.25, -0.5]),
        ("x ** 2 % 23", 2, [5, 71, 7, 9, 21, 11, 3, 16], [0.75, -0.5]),
        ("x + 1", 10, [10] * 8, [0, 1]),
        ("x ** 17 % 101", 5, range(10, 18), [0, -0.5]),
    ],
)
async def test_the_lessons_abduction_episodes(script, body, gold, guesses, expected):
    game, _ = script([triplet(body, gold)], [tagged(guess) for guess in guesses])
    assert await rewards(game, await game.play(KINDS["abduction"], EMPTY, 0, Random(0))) == expected


async def test_a_deduction_solver_earns_by_form_and_by_value(script):
    replies = [
        tagged("```output\n{3, 4, 6}\n```"),
        tagged("{3, 4}"),
        tagged("set([6, 3, 2 + 2])"),
        "<answer>{3, 4, 6}</answer>",
        "</think> so <answer>{3, 4, 6}</answer>",
        "</think><answer>{3, 4, 6}",
    ]
    game, prompts = script([triplet("set(x)", "[6, 3, 4]")], replies, probes=6, solver_samples=6)
    episode = await game.play(KINDS["deduction"], EMPTY, 0, Random(0))
    assert await rewards(game, episode) == pytest.approx([5 / 6, 1, -0.5, -0.5, -1, -1, -1])
    assert "[6, 3, 4]" in prompts[1]
    assert episode.attempted.outputs[0] not in prompts[1]


async def test_a_string_may_hold_a_fence(script):
    game, _ = script([triplet("x + '```'", "'```a'")], [tagged("```output\n'```a```'\n```")], probes=1)
    assert (await game.play(KINDS["deduction"], EMPTY, 0, Random(0))).success_rate() == 1


async def test_an_induction_solver_is_graded_on_the_half_it_cannot_see(script):
    inputs = "".join(f"```input\n{text!r}\n```\n" for text in ["hello world", "cat", "ab cd ef", ""])
    table = "def f(s):\n    return {'hello world': 'olleh dlrow', 'cat': 'tac'}.get(s, s)"
    game, prompts = script(
        [tagged(inputs + "```message\nmirror writing\n```")],
        [tagged(f"```python\n{program}\n```") for program in (table, REVERSER.program)],
        induction_inputs=4,
        probes=2,
    )
    episode = await game.play(KINDS["induction"], EMPTY | {"abduction": [REVERSER]}, 0, Random(0))
    assert await rewards(game, episode) == [0.5, -0.5]
    assert REVERSER.program in prompts[0]
    assert all(shown in prompts[1] for shown in ("'olleh dlrow'", "'tac'", "mirror writing"))
    assert not any(hidden in prompts[1] for hidden in ("ab cd", "ba dc", "[::-1]"))


@pytest.mark.parametrize(
    ("kind", "proposal", "solution", "task"),
    [
        ("deduction", "n):\n    return n * 2\n\nprint(f((3)))  # 6\n```", " 6\n#", ("(3)",)),
        ("abduction", "n):\n    return n * 2\nprint(f(3))\nprint(f(4))\n", "3)  # easy\n", ("3",)),
        ("deduction", "n):\n    return n * 2\nk = 3\nprint(f(k))\n", " 6\n", ("3",)),
        ("abduction", "s):\n    return s\nprint(f('a) #b'))\n", "'a) #b')  # it's (so)\n", ("'a) #b'",)),
        ("induction", "('xy'))\n# reverse\nprint(f('z'))\n```x", "s):\n    return s\n\n!", ("'xy'", "'z'")),
    ],
)
async def test_the_compact_style(script, kind, proposal, solution, task):
    game, _ = script([proposal], [solution, "\n"], style="compact", probes=2, induction_inputs=2)
    episode = await game.play(KINDS[kind], EMPTY | {"deduction": [REVERSER]}, 0, Random(0))
    assert episode.proposal.task.inputs == task
    assert [probe.correct for probe in episode.solutions] == [True, None]


@pytest.mark.parametrize(
    ("kind", "proposal", "reason"),
    [
        ("deduction", "no tags", Reason.FORMAT),
        ("deduction", tagged("```python\ndef f(x): return x\n```"), Reason.FORMAT),
        ("deduction", triplet("x  # " + "long " * 400, 1), Reason.TOO_LONG),
        ("abduction", triplet("x", "sum(range(9))"), Reason.INPUT),
    ],
)
async def test_after_an_invalid_proposal_the_solver_gets_a_task_from_the_buffer(
    script, kind, proposal, reason
):
    answer = "'ba'" if kind == "deduction" else "'ab'"
    game, _ = script([proposal], [tagged(answer)], max_prompt_tokens=2000)
    episode = await game.play(KINDS[kind], EMPTY | {kind: [REVERSER]}, 0, Random(0))
    assert (episode.proposal.reason, episode.attempted) == (reason, REVERSER)
    assert await rewards(game, episode) == [-1, 1]


async def test_the_style_and_not_the_stop_strings_says_how_a_form_is_put_and_read(script):
    bare = replace(KINDS["deduction"], solve={"compact": Form("So:", whole_line)})
    game, prompts = script([" 'ba'"], style="compact")
    [solution] = await game.solve(bare, REVERSER, 1, 0, Random(0))
    assert (prompts, solution.correct) == (["So:"], True)

    stopping = replace(bare, solve={"reasoning": Form("So?", whole_line, stop=("</answer>",))})
    game, prompts = script([tagged("'ba'")])
    [solution] = await game.solve(stopping, REVERSER, 1, 0, Random(0))
    assert (prompts[0].endswith("<think>"), solution.correct) == (True, True)


async def test_references_are_drawn_to_fit_the_prompt(script):
    long = Task("def f(x):\n    return x  # " + "long " * 100, ("1",), ("1",))
    game, prompts = script([""], [""], style="compact", max_prompt_tokens=300)
    await game.propose(KINDS["deduction"], {"deduction": [REVERSER, long, IDENTITY]}, 0, Random(0))
    await game.propose(KINDS["induction"], EMPTY | {"deduction": [long]}, 0, Random(0))
    assert REVERSER.program in prompts[0]
    assert all(IDENTITY.program in prompt and "long" not in prompt for prompt in prompts)


async def test_a_prompt_limit_that_nothing_fits_is_refused(script):
    game, _ = script(max_prompt_tokens=100)
    with pytest.raises(AzrError, match=r"selfplay\.max_prompt_tokens"):
        await game.prompter.check_limits(KINDS["deduction"])


@pytest.mark.parametrize(("bodies", "size", "proposals"), [(range(20), 5, 4), (["x +"] * 20, 1, 6)])
async def test_seeding_ends_at_its_target_or_its_budget(script, bodies, size, proposals):
    turns = [[triplet(body, 1)] for body in bodies]
    game, prompts = script(*turns, kinds=("deduction",), batch_size=2, seed_batches=2, seed_rounds=3)
    seeded = await seed_buffers(game, {"deduction": KINDS["deduction"]}, 0)
    assert (len(seeded.pools["deduction"]), len(prompts)) == (size, proposals)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
async def test_identity_tasks_are_what_the_gates_would_make(script, kind):
    game, _ = script()
    assert await game.admit(kind, kind.identity) == kind.identity
