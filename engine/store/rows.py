"""Lays out tasks and rollouts as the database's rows."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from engine.selfplay.batches import Outcome
from engine.selfplay.episode import Proposal, Rollout
from engine.selfplay.seeding import SEEDING, Seeded
from engine.selfplay.task import Task
from engine.store.database import Row

_VERDICTS = {True: "correct", False: "wrong", None: "malformed"}


class RolloutRow(NamedTuple):
    """A rollout that was not scored has no reward."""

    step: int
    kind: str
    episode: int
    role: str
    probe: int
    task: str | None
    tokens: int
    version: int
    verdict: str
    reward: float | None
    text: str


def task_rows(played: Outcome | Seeded) -> Iterator[Row]:
    if isinstance(played, Seeded):
        for kind, tasks in played.pools.items():
            yield from ((SEEDING, kind, index, *_task(task), True, None) for index, task in enumerate(tasks))
        return
    for kind, round_ in played.rounds.items():
        for index, (episode, new) in enumerate(zip(round_.episodes, round_.new, strict=True)):
            if episode.task:
                yield played.step, kind, index, *_task(episode.task), new, episode.success_rate()


def rollout_rows(played: Outcome | Seeded) -> Iterator[RolloutRow]:
    if isinstance(played, Seeded):
        for kind, proposals in played.proposals.items():
            yield from (_proposal((SEEDING, kind, index), p, None) for index, p in enumerate(proposals))
        return
    for kind, round_ in played.rounds.items():
        trained = len(round_.solver.rewards) // len(round_.episodes)
        for index, episode in enumerate(round_.episodes):
            place = (played.step, kind, index)
            key = episode.attempted.key().hex()
            if episode.proposal and round_.proposer:
                yield _proposal(place, episode.proposal, round_.proposer.rewards[index])
            for probe, rollout in enumerate(episode.solutions):
                reward = round_.solver.rewards[index * trained + probe] if probe < trained else None
                verdict = _VERDICTS[rollout.correct]
                yield RolloutRow(
                    *place, "solve", probe, key, *_sample(rollout), verdict, reward, rollout.text
                )


def read_task(row: dict[str, Any]) -> Task:
    return Task(
        row["program"], tuple(json.loads(row["inputs"])), tuple(json.loads(row["outputs"])), row["message"]
    )


def _task(task: Task) -> Row:
    return task.key().hex(), task.program, json.dumps(task.inputs), json.dumps(task.outputs), task.message


def _proposal(place: tuple[int, str, int], proposal: Proposal, reward: float | None) -> RolloutRow:
    key = proposal.task.key().hex() if proposal.task else None
    verdict = proposal.reason or "valid"
    return RolloutRow(
        *place, "propose", 0, key, *_sample(proposal.rollout), verdict, reward, proposal.rollout.text
    )


def _sample(rollout: Rollout) -> tuple[int, int]:
    return len(rollout.completion.tokens), min(rollout.completion.versions)
