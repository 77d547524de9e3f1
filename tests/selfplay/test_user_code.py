"""Custom rewards, and the messages for mistakes in the user's code."""

import importlib
import sys
from random import Random

import pytest
import trio

import azr
from engine.config import Config, Rewards
from engine.errors import first
from engine.selfplay.batches import Scorer
from engine.selfplay.user_code import locating_user_errors
from engine.support.concurrency import background
from tests.scripted import EMPTY, tagged, triplet

HEADING = "def reward(kind, role, episode, rollout, reward):\n"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "plugin.py").write_text
    sys.modules.pop("plugin", None)


async def rescore(script):
    game, _ = script([triplet("x + 1", 1)], [tagged(2), tagged(3)], probes=2, solver_samples=2)
    episode = await game.play(azr.KINDS["deduction"], EMPTY, 0, Random(0))
    scorer = Scorer(Config("m", selfplay=game.settings, rewards=Rewards(custom="plugin:reward")))
    with locating_user_errors():
        try:
            return await scorer.solver(azr.KINDS["deduction"], [episode])
        except BaseExceptionGroup as group:
            raise first(group) from None


async def test_a_figure_is_the_mean_over_the_rollouts_that_report_it(script, write_module):
    body = "    return azr.Reward(2 * reward, {'n': reward} | ({'right': 7} if rollout.correct else {}))"
    write_module(f"import azr\n{HEADING}{body}")
    batch = await rescore(script)
    assert (batch.rewards, batch.figures) == ([2, -1], {"n": 0.25, "right": 7})


async def test_async_rewards_of_a_batch_run_at_once(script, write_module):
    body = "    waiting.append(1)\n    while len(waiting) < 2:\n        await trio.sleep(0)\n    return 5"
    write_module(f"import trio\nwaiting = []\nasync {HEADING}{body}")
    with trio.fail_after(60):
        assert (await rescore(script)).rewards == [5, 5]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{HEADING}    return 1 / 0", r"plugin\.py, line 2, in reward: ZeroDivisionError"),
        (f"import json\n{HEADING}    json.loads('')", r"plugin\.py, line 3, in reward: JSONDecodeError"),
        (
            f"async {HEADING}    await episode.judge.outputs('def f(', ['1'])",
            r"plugin\.py, line 2, in reward: Rejected: syntax",
        ),
        (f"\n{HEADING}    return None", r"plugin\.py, line 2\) returned None"),
        (f"{HEADING}    return float('nan')", "not a finite number"),
        (f"import azr\n{HEADING}    return azr.Reward(0, {{'a/b': 1}})", "named a figure 'a/b'"),
        (f"import azr\n{HEADING}    return azr.Reward(0, {{f'{{n}}': 1 for n in range(33)}})", "over 32"),
        ("def reward(rollout): ...", r"line 1\) must be a function of kind, role"),
        ("x = 1\ndef reward(:", r"plugin\.py, line 2: SyntaxError"),
        ("x = 1\nimport no_such_module", r"plugin\.py, line 2, in <module>: ModuleNotFoundError"),
    ],
)
async def test_a_mistake_in_a_reward_is_named_with_its_place(script, write_module, source, message):
    write_module(source)
    with pytest.raises(azr.AzrError, match=message):
        await rescore(script)


def check_with_grader(write_module, grader):
    write_module(
        f"import azr, sys\n{grader}\nKIND = azr.Kind(name='mine', propose={{}}, solve={{}}, grade=grade)"
    )
    tasks = [{"kind": "mine", "program": "def f(x): return x", "input": "1", "answer": a} for a in "12"]
    return [result.correct for result in azr.check(tasks, {"selfplay.kinds": ["plugin:KIND"]})]


@pytest.mark.parametrize(
    "grader",
    [
        "def grade(judge, task, answer): return judge.matches(answer, task.outputs[0])",
        "async def grade(judge, task, answer): return judge.reproduces(task.program, [answer], task.outputs)",
    ],
    ids=["plain", "with no await"],
)
def test_a_grader_gives_the_right_verdict_however_it_is_written(write_module, grader):
    assert check_with_grader(write_module, grader) == [True, False]


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        ("async def grade(judge, task, answer):\n    task.output", "line 3, in grade: AttributeError"),
        ("async def grade(judge, task, answer):\n    sys.exit(0)", r"line 3, in grade: .*exit\(0\)"),
        ("async def grade(task, answer): ...", r"line 2\) must be a function of judge, task, answer"),
    ],
)
def test_a_mistake_in_a_kinds_grader_is_named_with_its_place(write_module, grader, message):
    with pytest.raises(azr.AzrError, match=rf"plugin\.py, {message}"):
        check_with_grader(write_module, grader)


async def test_a_reward_that_blocks_does_not_hold_up_a_stop(script, write_module):
    body = "    began.set()\n    release.wait(60)\n    ended.set()"
    write_module(
        f"from threading import Event\nbegan, release, ended = Event(), Event(), Event()\n{HEADING}{body}"
    )
    plugin = importlib.import_module("plugin")
    async with background(lambda: rescore(script)):
        await trio.to_thread.run_sync(plugin.began.wait)
    assert not plugin.ended.is_set()
    plugin.release.set()
