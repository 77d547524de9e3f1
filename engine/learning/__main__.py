"""A learner rank. Rank 0 alone talks to the engine: it passes each order on, and publishes each version."""

import ctypes
import os
import signal
import threading
import time
from collections import deque
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from engine.errors import AzrError
from engine.learning.checkpoint import Checkpoints
from engine.learning.publishing import Publisher
from engine.learning.trainer import Trainer
from engine.messages import LearnerSetup, Order, Report, Stop, Stopped, Trained, Update
from engine.model.loading import load_model, pick_device
from engine.node.link import EngineLink, run_child

_PR_SET_PDEATHSIG = 1
_PATIENCE = timedelta(days=30)  # The engine's stall watch is the deadline of every wait here.


class Engine:
    """The engine, as each rank sees it. Orders travel over gloo, so that no GPU collective waits for one."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._port: EngineLink[Order] | None = None if dist.get_rank() else EngineLink(LearnerSetup, Order)
        self._orders: deque[Order] = deque()
        self.setup: LearnerSetup = self._share(self._port and self._port.setup)

    def next_order(self) -> Order:
        """`Stop` overtakes the batches that are waiting."""
        while self._port and not (self._orders and self._port.inbox.empty()):
            order = self._port.inbox.get()
            (self._orders.appendleft if isinstance(order, Stop) else self._orders.append)(order)
        shared: Order = self._share(self._port and self._orders.popleft())
        return shared

    def report(self, message: Report) -> None:
        if self._port:
            self._port.send(message)

    def _share(self, value: object) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]


def main() -> None:
    if dist.is_torchelastic_launched():  # It puts each rank beyond the reach of its own process group.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    device = pick_device()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=os.environ.get("AZR_RENDEZVOUS", "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_PATIENCE,
    )
    engine = Engine()
    setup = engine.setup
    config = engine.setup.config
    if dist.get_world_size() != config.learner.ranks:
        raise AzrError(f"learner.ranks is {config.learner.ranks}, but {dist.get_world_size()} were launched.")
    model = load_model(setup.model, "auto", config.selfplay.longest)
    trainer = Trainer(model, config, device, setup.memory)
    publisher = Publisher(trainer, setup, engine.report)
    checkpoints = Checkpoints(
        trainer, setup, engine.report, dist.new_group(backend="gloo", timeout=_PATIENCE)
    )

    version = setup.version
    publisher.publish(version, Update())
    while version < config.steps and (update := train_step(trainer, engine)):
        version += 1
        publisher.publish(version, update)
        if version % config.checkpoint.every == 0 and version < config.steps:
            checkpoints.save(version, background=True)
    checkpoints.save(version, background=False)
    publisher.wait()
    engine.report(Stopped())
    threading.Event().wait()  # The engine takes any exit for a fault, and ends this process itself.


def train_step(trainer: Trainer, engine: Engine) -> Update | None:
    """Trains on each batch as it arrives. None: the engine said to stop, and the weights are untouched."""
    update = Update()
    while not isinstance(batch := engine.next_order(), Stop):
        start = time.perf_counter()
        trainer.accumulate(batch, update)
        if batch.last:
            update.grad_norm = trainer.step()
        update.busy_seconds += time.perf_counter() - start
        engine.report(Trained())
        if batch.last:
            return update
    return None


if __name__ == "__main__":
    run_child(main)
