"""An episode: propose a task, put it through the gates, and try to solve it.

Three things depart from the paper. A probe doubles as the solver's sample. TRR++ uses the statistics of this
batch, not running ones. A buffer holds each task once.
"""

from collections.abc import Awaitable, Callable, Sequence
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from engine.config import SelfPlay
from engine.messages import Completion, Request
from engine.selfplay.buffer import Pools
from engine.selfplay.context import draw_context
from engine.selfplay.grading import grade, validate
from engine.selfplay.judge import Judge
from engine.selfplay.programs import strip
from engine.selfplay.prompter import Prompter
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import Kind, Task
from engine.support.activity import Activity


class Rollout(Struct):
    """One response, with the token ids of its prompt."""

    prompt: Sequence[int]
    completion: Completion
    text: str
    correct: bool | None = None  # None for a proposal, and for a solution with no readable answer


class Proposal(Struct):
    """A proposer's response, with either the valid `task` that it made or the `reason` why it made none."""

    rollout: Rollout
    references: list[Task]
    task: Task | None = None
    reason: Reason | None = None


class Episode(Struct):
    """A proposal, and the attempts to solve a task."""

    proposal: Proposal | None  # None only with proposing off
    attempted: Task  # the proposed task if it is valid, else one from the buffer
    solutions: list[Rollout]  # by index, never by finishing order
    judge: Judge  # for a custom reward, which may run more programs

    @property
    def task(self) -> Task | None:
        """The valid task that this episode proposed."""
        return self.proposal.task if self.proposal else None

    def success_rate(self) -> float | None:
        """The share of probes that solved the proposed task, or None if there is no valid one."""
        if self.task is None:
            return None
        return sum(bool(probe.correct) for probe in self.solutions) / len(self.solutions)


class Game(Struct):
    """Plays episodes. `step` only tells the samplers how urgent a request is."""

    settings: SelfPlay
    judge: Judge
    prompter: Prompter
    sample: Callable[[Request], Awaitable[list[Completion]]]
    activity: Activity

    async def play(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Episode:
        proposal = await self.propose(kind, pools, step, rng) if self.settings.propose else None
        if proposal and proposal.task:
            task = proposal.task
            attempts = self.settings.probes
        else:
            task = rng.choice(pools[kind.name] or [kind.identity])
            attempts = self.settings.solver_samples
        solutions = await self.solve(kind, task, attempts, step, rng)
        return Episode(proposal, task, solutions, self.judge)

    async def propose(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Proposal:
        form = kind.propose[self.settings.style]
        context = draw_context(kind, pools, self.settings, rng)
        with self.activity.episode_in("proposing"):
            prompt = await self.prompter.to_propose(context)
            while not self.prompter.fits(prompt):
                context.shorten()
                prompt = await self.prompter.to_propose(context)
            [rollout] = await self._roll_out(prompt, form.stop, 1, step, rng)
        try:
            draft = context.complete(form.read(rollout.text, self.settings))
            with self.activity.episode_in("validating"):
                return Proposal(rollout, context.references, task=await self.admit(kind, draft))
        except Rejected as rejection:
            return Proposal(rollout, context.references, reason=rejection.reason)

    async def admit(self, kind: Kind, draft: Task) -> Task:
        """The valid task that a draft makes. Raises `Rejected` if it fails a gate or cannot be shown."""
        draft = replace(draft, program=strip(draft.program, self.settings.strip))
        task = await validate(self.judge, kind, draft)
        if not self.prompter.fits(await self.prompter.to_solve(kind, task)):
            raise Rejected(Reason.TOO_LONG)
        return task

    async def solve(self, kind: Kind, task: Task, attempts: int, step: int, rng: Random) -> list[Rollout]:
        form = kind.solve[self.settings.style]
        with self.activity.episode_in("solving"):
            prompt = await self.prompter.to_solve(kind, task)
            rollouts = await self._roll_out(prompt, form.stop, attempts, step, rng)
        answers = [form.read(rollout.text, self.settings) for rollout in rollouts]
        with self.activity.episode_in("grading"):
            verdicts = await grade(self.judge, kind, task, answers)
        return [replace(rollout, correct=right) for rollout, right in zip(rollouts, verdicts, strict=True)]

    async def _roll_out(
        self, prompt: Sequence[int], stop: tuple[str, ...], n: int, step: int, rng: Random
    ) -> list[Rollout]:
        request = Request(
            prompt=prompt,
            n=n,
            max_tokens=self.settings.max_response_tokens,
            temperature=self.settings.temperature,
            stop=stop,
            step=step,
            seed=rng.getrandbits(63),
        )
        completions = await self.sample(request)
        return [Rollout(prompt, done, self.prompter.tokenizer.decode(done.tokens)) for done in completions]
