"""Counters of a live run, which the schedule moves and the views read."""

from dataclasses import astuple, dataclass

import trio

from engine.errors import AzrError


@dataclass
class Progress:
    steps: int
    stage: str = "starting"
    steps_done: int = 0
    episodes_started: int = 0
    episodes_finished: int = 0
    tokens: int = 0  # sampled

    @property
    def episodes_open(self) -> int:
        return self.episodes_started - self.episodes_finished

    async def watch(self, patience: float) -> None:
        """The deadline of every wait that has no other: raises after `patience` seconds with no change."""
        seen, since = astuple(self), trio.current_time()
        while trio.current_time() - since < patience:
            await trio.sleep(patience / 10)
            if astuple(self) != seen:
                seen, since = astuple(self), trio.current_time()
        if self.stage == "starting":
            awaited = "the sampler and the learner to start"
        elif self.stage == "seeding" or self.episodes_open:
            awaited = "the sampler"
        else:
            awaited = "the learner's next version to be served"
        raise AzrError(
            f"Nothing has finished for {patience:g} s, while waiting for {awaited}. "
            "If it is only slow, raise stall_seconds."
        )
