"""The tokenizer, the sandbox and the learner of a simulated run. Each only takes time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from random import Random

import trio

import sandbox
from engine.config import Config
from engine.messages import Batch, Published, Request, Update, Weights
from engine.planning.costs import Hardware, Workload, copy_seconds
from engine.selfplay.judge import RUNS
from engine.selfplay.prompts import Form
from engine.selfplay.task import IDENTITY, Kind, Task

_GATE_SECONDS = 0.02  # for all of a proposal's runs
_BATCH_STRIDE = 1 << 24


def simulated_kind(name: str) -> Kind:
    """A kind whose prompts are the names of its batches, and whose programs are its own name."""

    async def grade(*_: object) -> bool:
        return True

    propose: Form[Task] = Form(f"{name}/propose", lambda *_: Task(name, IDENTITY.inputs))
    solve: Form[str] = Form(f"{name}/solve", lambda *_: None)
    return Kind(name=name, propose={"compact": propose}, solve={"compact": solve}, grade=grade)


class ModelTokenizer:
    """A `TextCodec` that turns a batch's name into a range of ids, as long as that batch's prompts."""

    def __init__(self, config: Config, workload: Workload) -> None:
        self._workload = workload
        self._longest = config.selfplay.max_prompt_tokens
        self._batches = [f"{kind}/{role}" for kind in config.selfplay.kinds for role in ("propose", "solve")]

    async def encode(self, text: str, opening: str | None = None) -> Sequence[int]:
        start = self._batches.index(text) * _BATCH_STRIDE
        return range(start, start + min(self._workload.prompt(text), self._longest))

    def decode(self, ids: Sequence[int]) -> str:
        return ""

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
        await trio.sleep(_GATE_SECONDS / RUNS)
        if interpreter == 0 and self._rng.random() >= self._valid.get(program, 1):
            return sandbox.Result(sandbox.Status.ERROR)
        return sandbox.Result(sandbox.Status.OK, text="0", value=0)


class ModelLearner:
    """A `Learner` that spends a batch's FLOPs at the hardware's rate, while a task runs `run`."""

    def __init__(self, config: Config, hardware: Hardware) -> None:
        self._config = config
        self._shape = hardware.shape
        self._flops_rate = hardware.learner_flops * (config.learner.ranks or 1)
        self._sent, self._batches = trio.open_memory_channel[Batch](math.inf)
        self._published, self.versions = trio.open_memory_channel[Published](math.inf)

    async def send(self, batch: Batch) -> None:
        await self._sent.send(batch)

    async def run(self) -> None:
        for version in range(1, self._config.steps + 1):
            update = await self._train_step()
            await trio.sleep(copy_seconds(self._shape, self._config))
            await self._published.send(Published(Weights(version, "", {}), update))
        self._published.close()

    async def _train_step(self) -> Update:
        update = Update()
        while True:
            batch = await self._batches.receive()
            seconds = self._flops(batch) / self._flops_rate
            update.busy_seconds += seconds
            await trio.sleep(seconds)
            if batch.last:
                return update

    def _flops(self, batch: Batch) -> float:
        # Prompts of one batch are all equal here, so only the same object is the same prompt.
        responses = defaultdict(list)
        for sample in batch.samples:
            responses[id(sample.prompt), len(sample.prompt)].append(len(sample.tokens))
        rank = self._config.learner.lora_rank
        return sum(
            self._shape.training_flops(prompt, lengths, rank) for (_, prompt), lengths in responses.items()
        )
