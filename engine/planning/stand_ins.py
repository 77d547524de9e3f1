"""The tokenizer, the sandbox and the learner of a simulated run. Each only takes time."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import count
from random import Random

import trio

import sandbox
from engine.config import Config
from engine.learning.dealing import flops, split
from engine.messages import Batch, Published, Request, Update, Weights
from engine.model.shape import Shape
from engine.planning.costs import RankCosts
from engine.planning.workload import Workload
from engine.selfplay.chance import RUNS
from engine.selfplay.prompts import Form
from engine.selfplay.task import IDENTITY, Kind, Task
from engine.support.concurrency import RisingValue

_GATE_SECONDS = 0.02  # for all of a proposal's runs
_BATCH_STRIDE = 1 << 40


def simulated_kind(name: str) -> Kind:
    """A kind whose prompts are the names of its batches, and whose programs are its own name."""

    async def grade(*_: object) -> bool:
        return True

    propose: Form[Task] = Form(f"{name}/propose", lambda *_: Task(name, IDENTITY.inputs))
    solve: Form[str] = Form(f"{name}/solve", lambda *_: None)
    return Kind(name=name, propose={"compact": propose}, solve={"compact": solve}, grade=grade)


class ModelTokenizer:
    """A `TextCodec` that turns a batch's name into a range of ids, as long as that batch's prompts."""

    chat = False

    def __init__(self, config: Config, workload: Workload) -> None:
        self._workload = workload
        self._numbers = count()
        self._longest = config.selfplay.max_prompt_tokens
        self._batches = [f"{kind}/{role}" for kind in config.selfplay.kinds for role in ("propose", "solve")]

    async def encode(self, text: str, opening: str | None = None) -> Sequence[int]:
        start = self._batches.index(text) * _BATCH_STRIDE + next(self._numbers)  # No two prompts are equal.
        return range(start, start + min(self._workload.prompt(text), self._longest))

    async def decode_all(self, samples: Sequence[Sequence[int]]) -> list[str]:
        return [""] * len(samples)

    def response_lengths(self, request: Request) -> list[int]:
        """Draws the length of each sample. The prompt's ids tell the batch that it belongs to."""
        batch = self._batches[request.prompt[0] // _BATCH_STRIDE]
        rng = Random(request.seed)
        return [min(self._workload.response(batch, rng), request.max_tokens) for _ in range(request.n)]


class ModelSandbox:
    """A `ProgramRunner` in which a kind's programs fail as often as the workload's proposals do."""

    settings = sandbox.Settings()

    def __init__(self, workload: Workload, seed: int) -> None:
        self._valid = workload.valid
        self._rng = Random(seed)

    async def run(
        self, program: str, arguments: str, *, cpu_seconds: float | None = None, interpreter: int = 0
    ) -> sandbox.Result:
        if arguments != IDENTITY.inputs[0]:  # Another input is being tried, to see if the program heeds it.
            return sandbox.Result(sandbox.Status.OK, text="1", value=1)
        fails = interpreter == 0 and self._rng.random() >= self._valid.get(program, 1)
        await trio.sleep(_GATE_SECONDS / RUNS)
        if fails:
            return sandbox.Result(sandbox.Status.ERROR)
        return sandbox.Result(sandbox.Status.OK, text="0", value=0)


class ModelLearner:
    """A `Learner` that deals each batch as the real one does, and takes its time, while a task runs `run`."""

    def __init__(self, config: Config, shape: Shape, costs: RankCosts) -> None:
        self._config = config
        self._costs = costs
        self._ranks = config.learner.ranks or 1
        self._flops = partial(flops, shape, config.learner.lora_rank)
        self._sent = 0
        self._trained = RisingValue()
        self._inbox, self._batches = trio.open_memory_channel[Batch](math.inf)
        self._published, self.versions = trio.open_memory_channel[Published](math.inf)

    async def send(self, batch: Batch) -> None:
        self._sent += 1
        await self._inbox.send(batch)

    async def catch_up(self) -> None:
        await self._trained.reach(self._sent)

    async def run(self) -> None:
        writing = trio.Semaphore(1)

        async def write(published: Published) -> None:
            await trio.sleep(self._costs.write)
            await self._published.send(published)
            writing.release()

        async with trio.open_nursery() as nursery:
            for version in range(1, self._config.steps + 1):
                update = await self._train_step()
                await writing.acquire()
                await trio.sleep(self._costs.snapshot)
                self._trained.rise(self._trained.value + 1)
                nursery.start_soon(write, Published(Weights(version, "", {}), update))
        self._published.close()

    async def _train_step(self) -> Update:
        update = Update()
        while True:
            batch = await self._batches.receive()
            micro_batches = split(
                batch.samples, self._config.learner.micro_batch_tokens, self._ranks, self._flops
            )
            work = [sum(map(self._flops, groups)) for groups in micro_batches]
            seconds = self._seconds(work) + (self._costs.each_step if batch.last else 0)
            update.flops += sum(work)
            update.busy_seconds += seconds
            await trio.sleep(seconds)
            if batch.last:
                return update
            self._trained.rise(self._trained.value + 1)

    def _seconds(self, work: list[float]) -> float:
        """The time for micro-batches of these FLOPs. In each pass, all ranks wait for the slowest."""
        slowest = [max(work[start : start + self._ranks]) for start in range(0, len(work), self._ranks)]
        return sum(slowest) / self._costs.flops + len(slowest) * self._costs.each_pass
