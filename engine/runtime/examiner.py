"""Scores the policy during training, against the one that the run started with."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from engine.evaluation.answers import Answerer
from engine.evaluation.scores import grade_suite
from engine.evaluation.suite import LoadedSuite
from engine.monitor.live import Monitor
from engine.store.run_dir import RunDir
from engine.support.activity import Activity


@dataclass(kw_only=True)
class Examiner:
    """Scores the suites through `answerer`, stores the scores, and tells the monitor."""

    suites: list[LoadedSuite]
    answerer: Answerer
    directory: RunDir
    activity: Activity
    monitor: Monitor

    async def evaluate(self, version: int) -> None:
        """Scores the suites, if they are due. The samplers must stay on `version` meanwhile."""
        config = self.answerer.config
        due = version % config.evaluation.every == 0 or version == config.steps
        if not (self.suites and due):
            return
        baselines = await trio.to_thread.run_sync(self.directory.read_baselines) if version else {}
        found = {}
        scores = []
        with self.activity.busy["evaluation"]:
            for suite, answerer in self._sittings():
                answers = await answerer.answer(suite)
                digest = answerer.digest(suite)
                found[digest] = await grade_suite(suite, answers, config.sandbox, self.activity.tick)
                scores += found[digest].scores(baselines.get(digest))
        if version == 0:
            await trio.to_thread.run_sync(self.directory.write_baselines, found)
        await trio.to_thread.run_sync(self.directory.record_evaluation, version, scores)
        self.monitor.evaluated(version, scores)

    def _sittings(self) -> Iterator[tuple[LoadedSuite, Answerer]]:
        """Each suite with its answerer, and perhaps once more with a greedy one."""
        config = self.answerer.config
        greedy = replace(config, evaluation=replace(config.evaluation, samples=1))
        for suite in self.suites:
            yield suite, self.answerer
            if config.evaluation.also_greedy and config.evaluation.samples > 1:
                yield (
                    replace(suite, name=f"{suite.name}-greedy"),
                    dataclasses.replace(self.answerer, config=greedy),
                )
