"""A learner rank. Rank 0 alone talks to the engine: it passes each order on, and publishes each version."""

import ctypes
import os
import signal
import threading
import time
from collections import deque

import torch.distributed as dist

from engine.errors import AzrError
from engine.learning.checkpoint import CheckpointWriter, restore
from engine.learning.groups import PATIENCE, from_first_rank, new_host_group
from engine.learning.publishing import Publisher
from engine.learning.rate import learning_rate
from engine.learning.trainer import Trainer
from engine.messages import LearnerSetup, Order, Report, Stop, Stopped, Trained, Update
from engine.model.loading import limit_memory, load_to_train, pick_device
from engine.node.link import EngineLink

_PR_SET_PDEATHSIG = 1


class SharedLink:
    """The link to the engine, which rank 0 holds for all ranks.

    Orders reach the other ranks over gloo, so that no GPU collective waits for one.
    """

    def __init__(self) -> None:
        self._group = new_host_group()
        self._link: EngineLink[Order] | None = None
        if dist.get_rank() == 0:
            self._link = EngineLink(LearnerSetup, Order)
        self._orders: deque[Order] = deque()
        self.setup: LearnerSetup = from_first_rank(self._link.setup if self._link else None, self._group)

    def next_order(self) -> Order:
        """Waits for the next order, on every rank."""
        order: Order = from_first_rank(self._take_order(self._link) if self._link else None, self._group)
        return order

    def agree(self, choice: bool) -> bool:
        """Rank 0's choice, on every rank."""
        return bool(from_first_rank(choice, self._group))

    def report(self, message: Report) -> None:
        if self._link:
            self._link.send(message)

    def _take_order(self, link: EngineLink[Order]) -> Order:
        """The oldest order, except that `Stop` overtakes the batches that are waiting."""
        while not self._orders or not link.inbox.empty():
            order = link.inbox.get()
            if isinstance(order, Stop):
                self._orders.appendleft(order)
            else:
                self._orders.append(order)
        return self._orders.popleft()


def main() -> None:
    if dist.is_torchelastic_launched():  # It puts each rank beyond the reach of its own process group.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    device = pick_device()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=os.environ.get("AZR_RENDEZVOUS", "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=PATIENCE,
    )
    engine = SharedLink()
    setup = engine.setup
    config = engine.setup.config
    if dist.get_world_size() != config.learner.ranks:
        raise AzrError(f"learner.ranks is {config.learner.ranks}, but {dist.get_world_size()} were launched.")
    limit_memory(device, setup.budget.limit)
    model = load_to_train(setup.model.folder, config.dtype)
    trainer = Trainer(model, config, device, setup.budget, setup.model.adapter)
    publisher = Publisher(trainer, setup, engine.report)
    checkpoint_group = new_host_group()
    checkpoints = CheckpointWriter(trainer, setup, engine.report, checkpoint_group)
    if setup.resume:
        restore(trainer, setup.resume, checkpoint_group)

    version = setup.version
    publisher.publish(version, Update())
    while version < config.steps:
        update = train_step(trainer, engine, learning_rate(config, step=version))
        if update is None:
            break
        version += 1
        publisher.publish(version, update)
        if version < config.steps and engine.agree(checkpoints.is_due(version)):
            checkpoints.save(version, background=True)
        engine.report(Trained())
    checkpoints.save(version, background=False)
    publisher.wait()
    engine.report(Stopped())
    threading.Event().wait()  # The engine takes any exit for a fault, and ends this process itself.


def train_step(trainer: Trainer, engine: SharedLink, rate: float) -> Update | None:
    """Trains on each batch as it arrives. None: the engine said to stop, and the weights are untouched."""
    update = Update(learning_rate=rate)
    while True:
        batch = engine.next_order()
        if isinstance(batch, Stop):
            return None
        start = time.perf_counter()
        trainer.accumulate(batch, update)
        if batch.last:
            update.grad_norm = trainer.step(rate)
        update.busy_seconds += time.perf_counter() - start
        if batch.last:
            return update
        engine.report(Trained())
