"""Turns what was played into the records that a run keeps."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from engine.config import Role
from engine.model.tokenizer import Tokenizer
from engine.selfplay.batches import Outcome
from engine.selfplay.episode import Episode, Proposal, Rollout
from engine.selfplay.oversight import Screen
from engine.selfplay.seeding import SEEDING, Seeded
from engine.selfplay.task import Task
from engine.store.records import FlagRecord, RolloutRecord, TaskRecord

_VERDICTS = {True: "correct", False: "wrong", None: "malformed"}

# A step, a kind, and an episode's number.
_Place = tuple[int, str, int]


class Rows(Struct):
    """All the records of one step, or of seeding. Of an episode's probes, only the first has its prompt."""

    step: int
    tasks: list[TaskRecord]
    rollouts: list[RolloutRecord]
    flags: list[FlagRecord]


def rows_of(played: Outcome | Seeded, tokenizer: Tokenizer, screen: Screen) -> Rows:
    """Lays out and screens what was played. It is too slow for the event loop."""
    if isinstance(played, Seeded):
        step = SEEDING
        tasks = list(_seed_tasks(played))
        pairs = list(_seed_rollouts(played))
    else:
        step = played.step
        tasks = list(_proposed_tasks(played))
        pairs = list(_step_rollouts(played))

    firsts = [(record, rollout) for record, rollout in pairs if record.probe == 0]
    prompts = tokenizer.spell_out([rollout.prompt for _, rollout in firsts])
    for (record, _), prompt in zip(firsts, prompts, strict=True):
        record.prompt = prompt

    flags = [
        FlagRecord(step, record.kind, record.episode, record.role, record.probe, *match, text=rollout.text)
        for record, rollout in pairs
        for match in screen.matches(rollout.text)
    ]
    return Rows(step, tasks, [record for record, _ in pairs], flags)


def _seed_tasks(seeded: Seeded) -> Iterator[TaskRecord]:
    for kind, tasks in seeded.pools.items():
        for index, task in enumerate(tasks):
            yield _task((SEEDING, kind, index), task, new=True, success_rate=None)


def _proposed_tasks(outcome: Outcome) -> Iterator[TaskRecord]:
    for kind, played in outcome.rounds.items():
        for index, episode in enumerate(played.episodes):
            if episode.task:
                yield _task(
                    (outcome.step, kind, index), episode.task, played.new[index], episode.measured_rate()
                )


def _seed_rollouts(seeded: Seeded) -> Iterator[tuple[RolloutRecord, Rollout]]:
    for kind, proposals in seeded.proposals.items():
        for index, proposal in enumerate(proposals):
            yield _proposal((SEEDING, kind, index), proposal, reward=None)


def _step_rollouts(outcome: Outcome) -> Iterator[tuple[RolloutRecord, Rollout]]:
    for kind, played in outcome.rounds.items():
        scored = len(played.solver.rewards) // len(played.episodes)  # of each episode's probes
        for index, episode in enumerate(played.episodes):
            place = (outcome.step, kind, index)
            if episode.proposal and played.proposer:
                yield _proposal(place, episode.proposal, played.proposer.rewards[index])
            yield from _probes(place, episode, played.solver.rewards[index * scored : (index + 1) * scored])


def _task(place: _Place, task: Task, new: bool, success_rate: float | None) -> TaskRecord:
    return TaskRecord(
        *place,
        task=task.key().hex(),
        program=task.program,
        inputs=task.inputs,
        outputs=task.outputs,
        message=task.message,
        new=new,
        success_rate=success_rate,
    )


def _proposal(place: _Place, proposal: Proposal, reward: float | None) -> tuple[RolloutRecord, Rollout]:
    key = proposal.task.key().hex() if proposal.task else None
    verdict = proposal.reason.value if proposal.reason else "valid"
    return _rollout(place, "propose", 0, key, proposal.rollout, verdict, reward)


def _probes(
    place: _Place, episode: Episode, rewards: Sequence[float]
) -> Iterator[tuple[RolloutRecord, Rollout]]:
    key = episode.attempted.key().hex()
    for probe, rollout in enumerate(episode.solutions):
        reward = rewards[probe] if probe < len(rewards) else None
        yield _rollout(place, "solve", probe, key, rollout, _VERDICTS[rollout.correct], reward)


def _rollout(
    place: _Place,
    role: Role,
    probe: int,
    key: str | None,
    rollout: Rollout,
    verdict: str,
    reward: float | None,
) -> tuple[RolloutRecord, Rollout]:
    record = RolloutRecord(
        *place,
        role=role,
        probe=probe,
        task=key,
        tokens=len(rollout.completion.tokens),
        version=min(rollout.completion.versions),
        verdict=verdict,
        reward=reward,
        text=rollout.text,
        prompt=None,
    )
    return record, rollout
