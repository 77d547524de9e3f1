"""Lays out tasks and rollouts as the database's rows."""

import json
from collections.abc import Iterator

from engine.selfplay.batches import Outcome
from engine.selfplay.episode import Rollout
from engine.selfplay.task import Task

Row = tuple[object, ...]
SEEDING = -1  # the step of the tasks that the buffers start with
_VERDICTS = {True: "correct", False: "wrong", None: "malformed"}


def task_row(step: int, kind: str, episode: int, task: Task, new: bool, success_rate: float | None) -> Row:
    source = task.program, json.dumps(task.inputs), json.dumps(task.outputs), task.message
    return step, kind, episode, task.key(), *source, new, success_rate


def task_rows(outcome: Outcome) -> Iterator[Row]:
    for kind, played in outcome.rounds.items():
        for index, (episode, new) in enumerate(zip(played.episodes, played.new, strict=True)):
            if episode.proposal.task is not None:
                yield task_row(outcome.step, kind, index, episode.proposal.task, new, episode.success_rate())


def rollout_rows(outcome: Outcome) -> Iterator[Row]:
    """A probe that was not trained on has no reward."""
    for kind, played in outcome.rounds.items():
        trained = len(played.solver.rewards) // len(played.episodes)
        for index, episode in enumerate(played.episodes):
            place, proposal, key = (outcome.step, kind, index), episode.proposal, episode.attempted.key()
            yield (
                *(*place, "propose", 0, key if proposal.task else None),
                *_sample(proposal.rollout),
                *(proposal.reason or "valid", played.proposer.rewards[index]),
            )
            for probe, rollout in enumerate(episode.solutions):
                reward = played.solver.rewards[index * trained + probe] if probe < trained else None
                yield *place, "solve", probe, key, *_sample(rollout), _VERDICTS[rollout.correct], reward


def _sample(rollout: Rollout) -> Row:
    return rollout.text, len(rollout.completion.tokens), min(rollout.completion.versions)
