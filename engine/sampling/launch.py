"""Opens whichever sampler the config names, and counts its work."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from engine.config import Config
from engine.messages import Completion, Request, SamplerBudget, Weights
from engine.node.placement import Placement
from engine.node.restarts import Restarts
from engine.sampling import Sampler
from engine.sampling.builtin.client import open_builtin
from engine.sampling.sglang.launch import FleetLauncher
from engine.support.activity import Activity


@dataclass
class CountedSampler:
    """A `Sampler` that counts another's busy time and tokens."""

    inner: Sampler
    activity: Activity

    async def sample(self, request: Request) -> list[Completion]:
        with self.activity.busy["sampler"]:
            completions = await self.inner.sample(request)
        self.activity.tokens += sum(len(completion.tokens) for completion in completions)
        return completions

    async def load(self, weights: Weights) -> float:
        with self.activity.busy["sync"]:
            return await self.inner.load(weights)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async with self.inner.paused():
            with self.activity.busy["sampler"].held(), self.activity.busy["sync"].held():
                yield


@asynccontextmanager
async def open_sampler(
    config: Config,
    model: Path,
    placement: Placement,
    budget: SamplerBudget,
    *,
    logs: Path,
    scratch: Path,
    activity: Activity,
    restarts: Restarts,
) -> AsyncIterator[CountedSampler]:
    """Yields at once, while the processes start. SGLang servers serve only after a first `load`."""
    opening: AbstractAsyncContextManager[Sampler]
    if config.sampler.backend == "builtin":
        opening = open_builtin(config, model, placement.samplers, budget, logs)
    else:
        opening = FleetLauncher(config, model, placement, budget, logs, scratch, activity, restarts).open()
    async with opening as sampler:
        yield CountedSampler(sampler, activity)
