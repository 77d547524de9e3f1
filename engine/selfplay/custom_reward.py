"""The user's own reward: calls it, and checks what it returns."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import SupportsFloat

import trio
from msgspec import Struct
from msgspec.structs import replace

import sandbox
from engine.config import Role
from engine.errors import AzrError
from engine.selfplay.episode import Episode, Rollout
from engine.selfplay.judge import Judge
from engine.selfplay.user_code import awaited, describe, require_arguments, resolve
from engine.support.concurrency import each
from engine.support.side_loop import SideLoop, call_on, in_abandoned_thread

# Each figure becomes a series of the metrics, so there can be only so many.
_MOST_FIGURES = 32
_FIGURE_NAME = re.compile(r"[\w -]{1,64}")


class Reward(Struct, frozen=True):
    """What a custom reward may return in place of a number: the number, and figures of its own by name."""

    value: float
    figures: Mapping[str, float] = {}


class _RunnerOnEngineLoop:
    """A `ProgramRunner` for another loop, which sends each job to the engine's."""

    def __init__(self, judge: Judge, engine_loop: trio.lowlevel.TrioToken) -> None:
        self._judge = judge
        self._engine_loop = engine_loop

    @property
    def settings(self) -> sandbox.Settings:
        return self._judge.box.settings

    async def run(
        self, program: str, arguments: str, *, cpu_seconds: float | None = None, interpreter: int = 0
    ) -> sandbox.Result:
        job = partial(
            self._judge.box.run, program, arguments, cpu_seconds=cpu_seconds, interpreter=interpreter
        )
        return await call_on(self._engine_loop, job)


class CustomReward:
    """The function at `rewards.custom`. It takes kind, role, episode, rollout and reward."""

    def __init__(self, path: str) -> None:
        self._function = resolve(path, "rewards.custom")
        self._name = describe(self._function, "rewards.custom")
        self._loop = SideLoop()
        self._figures: set[str] = set()
        require_arguments(self._function, "rewards.custom", ["kind", "role", "episode", "rollout", "reward"])

    async def apply(
        self, kind: str, role: Role, scored: Sequence[tuple[Episode, Rollout, float]]
    ) -> list[Reward]:
        """Rescores a batch. A plain function runs in a thread, and an async one on all rollouts at once.

        Neither runs on the engine's loop, where one that hangs would keep the run from stopping.
        """
        engine_loop = trio.lowlevel.current_trio_token()

        def call_all() -> list[object]:
            results = []
            for episode, rollout, reward in scored:
                judge = Judge(_RunnerOnEngineLoop(episode.judge, engine_loop))
                results.append(self._function(kind, role, replace(episode, judge=judge), rollout, reward))
            return results

        results = await in_abandoned_thread(call_all)
        return await call_on(self._loop.token, partial(each, self._finish, results))

    async def _finish(self, result: object) -> Reward:
        result = await awaited(result)
        if not isinstance(result, Reward):
            return Reward(self._finite(result))
        for name in result.figures:
            self._check_name(name)
        figures = {name: self._finite(value) for name, value in result.figures.items()}
        return Reward(self._finite(result.value), figures)

    def _finite(self, number: object) -> float:
        if not isinstance(number, SupportsFloat) or not math.isfinite(number):
            raise AzrError(f"{self._name} returned {number!r}, which is not a finite number.")
        return float(number)

    def _check_name(self, name: object) -> None:
        if not isinstance(name, str) or not _FIGURE_NAME.fullmatch(name):
            raise AzrError(
                f"{self._name} named a figure {name!r}. "
                "A name has up to 64 letters, digits, spaces, hyphens and underscores."
            )
        self._figures.add(name)
        if len(self._figures) > _MOST_FIGURES:
            raise AzrError(f"{self._name} reported over {_MOST_FIGURES} different figures.")
