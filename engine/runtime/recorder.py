"""What happens to a finished step: it is screened, summed up, stored and shown."""

from collections.abc import Sequence
from dataclasses import dataclass

import trio

from engine.monitor.live import Monitor
from engine.planning.useful import UsefulWork
from engine.runtime.setup import RunSetup
from engine.runtime.stopping import FLAGGED, Stopping
from engine.selfplay.batches import Outcome
from engine.selfplay.seeding import Seeded
from engine.store.records import FlagRecord, StepSummary
from engine.store.rows import Rows, rows_of
from engine.store.run_dir import RunDir
from engine.store.summary import Conditions, summarize
from engine.support.activity import Activity
from engine.support.concurrency import on_failure


@dataclass
class Recorder:
    """Stores what a run does, and tells the monitor."""

    setup: RunSetup
    directory: RunDir
    activity: Activity
    monitor: Monitor
    stopping: Stopping

    def __post_init__(self) -> None:
        node = self.setup.node
        self._useful_work = UsefulWork(self.setup.config, node.hardware, known=node.peak_flops is not None)

    async def seeds(self, seeded: Seeded) -> None:
        def store() -> Rows:
            rows = self._rows(seeded)
            self.directory.record(rows)
            return rows

        rows = await trio.to_thread.run_sync(store)
        self._heed(rows.flags)

    async def step(self, outcome: Outcome) -> None:
        conditions = Conditions(
            precision=self.setup.config.dtype,
            peak_flops=self.setup.node.peak_flops,
            samplers=len(self.activity.servers or self.setup.node.placement.samplers),
            useful_share=self._useful_work.add(outcome),
            busy_seconds=self.activity.end_step(),
            bottleneck=self.activity.bottleneck(),
        )

        def store() -> tuple[Rows, StepSummary]:
            rows = self._rows(outcome)
            flag_counts = dict.fromkeys(self.setup.rules.screen.categories, 0)
            for flag in rows.flags:
                flag_counts[flag.category] += 1
            summary = summarize(outcome, conditions, flag_counts)
            self.directory.record(rows, summary)
            return rows, summary

        rows, summary = await trio.to_thread.run_sync(store)
        self.activity.steps_done = outcome.step + 1
        with on_failure(self.stopping.fail):
            self.monitor.step_finished(summary)
            self._heed(rows.flags)

    def _rows(self, played: Outcome | Seeded) -> Rows:
        return rows_of(played, self.setup.model.tokenizer, self.setup.rules.screen)

    def _heed(self, flags: Sequence[FlagRecord]) -> None:
        """Shows the flags, and stops the run for one that the config says to."""
        self.monitor.flagged(flags)
        for flag in flags:
            if flag.category in self.setup.config.oversight.stop_on:
                cause = f"a flag of category {flag.category}, which `azr inspect RUN flags` shows,"
                self.stopping.request(cause, FLAGGED)
