"""What happens to a finished step: it is screened, summed up, stored and shown, and now and then scored."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import structlog
import trio

from engine.evaluation.answers import Answerer
from engine.evaluation.scores import score
from engine.monitor.metrics import Metrics
from engine.monitor.trackers import Track
from engine.runtime.setup import Preflight
from engine.selfplay.batches import Outcome
from engine.selfplay.oversight import Flag
from engine.selfplay.seeding import Seeded
from engine.store.rows import rollout_rows
from engine.store.run_dir import RunDir
from engine.store.summary import summarize
from engine.support.activity import Activity, bottleneck

log = structlog.get_logger()


@dataclass
class Recorder:
    """`halt` is called with the reason, when a flag is to stop the run."""

    given: Preflight
    directory: RunDir
    activity: Activity
    metrics: Metrics
    track: Track
    halt: Callable[[str], None]

    async def seeds(self, seeded: Seeded) -> None:
        self._heed(await trio.to_thread.run_sync(self._store, seeded, {}))

    async def step(self, outcome: Outcome) -> None:
        peak = self.given.peak_flops
        update = outcome.update
        summary: dict[str, Any] = {
            "precision": self.given.config.dtype,
            "busy_seconds": self.activity.end_step(),
            "bottleneck": bottleneck(self.activity.shares()),
            "samplers": len(self.activity.servers) or 1,
            "mfu": peak and update.flops / update.busy_seconds / peak,
        }
        flags = await trio.to_thread.run_sync(self._store, outcome, summary)
        self.activity.steps_done = outcome.step + 1
        self.metrics.observe(summary)
        log.info("step", **summary)
        self._heed(flags)

    async def evaluate(self, version: int, answerer: Answerer) -> None:
        """The samplers must stay on `version` meanwhile. Nothing here can reach a buffer."""
        config = self.given.config
        if not self.given.suites or (version % config.evaluation.every and version < config.steps):
            return
        with self.activity.busy["evaluation"]:
            results = [
                (
                    await score(loaded, await answerer.answer(loaded), config.sandbox, self.activity.tick)
                ).figures()
                for loaded in self.given.suites
            ]
        passed = {result["suite"]: result["pass@1"] for result in results}
        await trio.to_thread.run_sync(self.directory.record_evaluation, version - 1, results)
        await trio.to_thread.run_sync(self.track, version, {"evaluation": passed})
        self.metrics.scores |= {suite: percent / 100 for suite, percent in passed.items()}
        log.info("evaluated", version=version, **passed)

    def _store(self, played: Outcome | Seeded, summary: dict[str, Any]) -> list[Flag]:
        """In a thread. For a step, it fills in `summary`."""
        rollouts = list(rollout_rows(played))
        flags = self.given.screen.flags(rollouts)
        if isinstance(played, Outcome):
            summary |= summarize(played) | {"flags": dict(Counter(flag.category for flag in flags))}
            self.track(played.step, summary)
        self.directory.record(played, rollouts, flags, summary)
        return flags

    def _heed(self, flags: list[Flag]) -> None:
        self.metrics.flags.update(flag.category for flag in flags)
        for flag in flags:
            log.debug("flagged", **{name: value for name, value in flag._asdict().items() if name != "text"})
            if flag.category in self.given.config.oversight.stop_on:
                self.halt(f"a flag of category {flag.category}, which `azr inspect RUN flags` shows,")
