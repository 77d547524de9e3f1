"""What each experiment changes. Those in the loss are with the learner's tests."""

from collections import Counter
from random import Random
from statistics import fmean

import pytest
from msgspec.structs import replace

from engine.config import Config, LearnerSettings, Rewards, SelfPlay
from engine.errors import AzrError
from engine.learning.rate import learning_rate
from engine.messages import Completion
from engine.selfplay import programs
from engine.selfplay.batches import Scored, Scorer
from engine.selfplay.context import draw_context
from engine.selfplay.episode import Episode, Proposal, Rollout
from engine.selfplay.kinds import KINDS
from engine.selfplay.plugins import load_kinds
from engine.selfplay.reasons import Reason
from engine.selfplay.task import IDENTITY, Task
from engine.selfplay.task_file import Entry, read_seeds
from tests.scripted import EMPTY, REVERSER, tagged, triplet
from tests.world import World, make_config

DEDUCTION = KINDS["deduction"]
BRANCHY = Task("def f(x):\n    for i in x:\n        if i:\n            return i + 1", ("[1]",), ("2",))


def trained(**play):
    world = World(make_config(1, steps=2, **play), Random(0))
    world.seed_entries = [
        Entry(KINDS[name], Task("def f(x): return 7", ("0",)), None) for name in ("deduction", "abduction")
    ]
    return [batch for step, batch, _ in world.run().batches if step == 1], world


def test_a_subset_of_kinds_with_no_references():
    batches, world = trained(kinds=("deduction",), references=0)
    assert sorted(batch.name for batch in batches) == ["deduction/propose", "deduction/solve"]
    assert {world.decode(s.prompt) for b in batches if "propose" in b.name for s in b.samples} == {
        "```python\ndef f("
    }


def test_an_untrained_proposer_still_fills_the_buffers():
    batches, world = trained(proposer_weight=0)
    assert [batch.name.split("/")[1] for batch in batches] == ["solve"] * 3
    assert any(any(played.new) for outcome in world.outcomes for played in outcome.rounds.values())


def test_with_proposing_off_only_the_seed_tasks_are_solved():
    batches, world = trained(propose=False, kinds=("deduction", "abduction"))
    assert len(batches) == 2
    assert all("return 7" in world.decode(request.prompt) for request, _, _ in world.requests)


def test_the_global_baseline_waits_for_all_six_batches():
    batches, world = trained(baseline="global")
    pairs = {
        (r, s.advantage)
        for b in world.outcomes[1].batches()
        for sent in batches
        if sent.name == b.name
        for r, s in zip(b.rewards, sent.samples, strict=True)
    }
    assert len({(reward, round(z, 9)) for reward, z in pairs}) == len({reward for reward, _ in pairs}) > 1
    assert fmean(sample.advantage for batch in batches for sample in batch.samples) == pytest.approx(0)


def rollout(correct=None):
    return Rollout([0], Completion([0], [0.0], [0], False), "", correct)


def test_grpo_compares_a_solution_only_with_those_of_its_task():
    batch = Scored("deduction", "solve", [rollout()] * 4, [1, -0.5, 1, 1])
    samples = batch.for_learner(SelfPlay(baseline="task", solver_samples=2), [], False).samples
    assert [sample.advantage for sample in samples] == [1, -1, 0, 0]


async def bonus_reward(right=1, **settings):
    probes = [rollout(index < right) for index in range(4)]
    episode = Episode(Proposal(rollout(), [IDENTITY], BRANCHY), BRANCHY, probes, judge=None)
    scorer = Scorer(Config("m", rewards=Rewards(**settings)))
    batch = await scorer.proposer(DEDUCTION, [episode], [True], pool=[BRANCHY, IDENTITY, IDENTITY, IDENTITY])
    return batch.rewards[0]


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        ("add-sum", 0.75 + 0.7),
        ("add-product", 0.75 + 0.1),
        ("times-sum", 0.75 * 0.7),
        ("times-product", 0.75 * 0.1),
    ],
)
async def test_the_four_ways_to_combine_bonuses(combine, expected):
    # A complexity of 3 in 15, and a surprise of 0.75 that is capped at 0.5.
    assert await bonus_reward(complexity=1, surprise=1, combine=combine) == pytest.approx(expected)
    assert await bonus_reward(right=0, complexity=1, surprise=1, combine=combine) == 0


async def test_halstead_and_edit_distance_bonuses():
    assert await bonus_reward(halstead=1) == pytest.approx(0.75 + 0.3 * 3 / 10, abs=0.01)
    shared = len(IDENTITY.program) / len(BRANCHY.program)
    assert 0.5 * (1 - shared) <= await bonus_reward(edit_distance=0.5) - 0.75 < 0.5


def test_recent_references_are_drawn_more_often():
    pools = {"deduction": [replace(IDENTITY, born=-1), replace(REVERSER, born=7)]}
    for draw, share in (("uniform", 0.5), ("recent", 0.9)):
        settings = SelfPlay(references=1, reference_draw=draw)
        born = Counter(
            draw_context(DEDUCTION, pools, settings, Random(n)).references[0].born for n in range(1000)
        )
        assert born[7] / 1000 == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        (["comments"], "import math\nN = [2]\n\ndef f(x):\n    return '#'"),
        (["globals"], 'import math\ndef f(x):\n    """Doc."""\n    return "#"  # why'),
    ],
)
async def test_stripping(script, what, expected):
    program = 'import math\nN = [\n    2]\ndef f(x):\n    """Doc."""\n    return "#"  # why'
    game, _ = script(strip=what)
    assert (await game.admit(DEDUCTION, Task(program, ("1",)))).program == expected
    assert programs.strip("def f(", what) == "def f("


@pytest.mark.parametrize(("body", "outputs"), [("g_0(x) + '!'", ("'cba!'",)), ("x  # g_0(x)", None)])
async def test_a_composite_proposal_must_call_its_helper(script, body, outputs):
    game, prompts = script([triplet(body, "'abc'")], composite_rate=1)
    proposal = await game.propose(DEDUCTION, {"deduction": [REVERSER]}, 0, Random(0))
    assert "def g_0(s)" in prompts[0]
    assert proposal.task.outputs == outputs if outputs else proposal.reason is Reason.NOT_COMPOSITE


@pytest.mark.parametrize(("body", "right"), [("x[3]", "indexerror: out of range"), ("x[0]", "NoError")])
async def test_error_deduction(script, body, right):
    game, _ = script([triplet(body, "[1]")], [tagged(right), tagged("KeyError")], probes=2)
    episode = await game.play(KINDS["error"], EMPTY, 0, Random(0))
    assert [probe.correct for probe in episode.solutions] == [True, False]


def test_official_seed_lines(tmp_path):
    (tmp_path / "seeds.jsonl").write_text(
        '{"snippet": "def f(x): return e", "input": "1", "output": "...", "imports": ["import math"]}\n'
        '{"snippet": "def f(x): return x", "inputs": ["1", "2"], "message": "same", "imports": []}'
    )
    entries = list(read_seeds(tmp_path / "seeds.jsonl", KINDS))
    assert [entry.kind.name for entry in entries] == ["deduction", "abduction", "induction"]
    assert entries[0].draft == Task("import math\ndef f(x): return e", ("1",))


async def test_the_users_templates(script, tmp_path):
    (tmp_path / "deduction.solve.jinja").write_bytes("Évalue\r\n{{ task.program }}".encode("utf-8-sig"))
    (tmp_path / "abduction.solve.jinja").write_text("Look:\n{{ task.programme }}")
    kinds, (game, prompts) = load_kinds(SelfPlay(prompts=str(tmp_path))), script([""])
    await game.solve(kinds["deduction"], IDENTITY, 1, 0, Random(0))
    assert f"Évalue\n{IDENTITY.program}" in prompts[0]
    with pytest.raises(AzrError, match=r"abduction\.solve\.jinja, line 2: .*programme"):
        await game.prompter.check_limits(kinds["abduction"])
    (tmp_path / "deduction.solver.jinja").touch()
    with pytest.raises(AzrError, match=r"Did you mean deduction\.solve\.jinja"):
        load_kinds(SelfPlay(prompts=str(tmp_path)))


@pytest.mark.parametrize(
    ("warmup_steps", "decay", "expected"),
    [
        (0, "none", [1, 1, 1, 1, 1, 1]),
        (2, "linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (3, "cosine", [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        (6, "cosine", [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
    ],
)
def test_the_learning_rate_warms_up_and_decays(warmup_steps, decay, expected):
    config = Config(
        "m", steps=6, learner=LearnerSettings(learning_rate=1, warmup_steps=warmup_steps, decay=decay)
    )
    assert [learning_rate(config, step) for step in range(6)] == pytest.approx(expected)


def test_a_program_too_deep_to_measure_scores_0():
    assert programs.cognitive_complexity("def f(x): return " + "x+" * 16000 + "x") == 0
    assert programs.cognitive_complexity("def f(x):\n    if x:\n        return 1") == 1
