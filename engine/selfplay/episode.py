"""An episode: propose a task, put it through the gates, and try to solve it.

Three things depart from the paper. A probe doubles as the solver's sample. TRR++ uses the statistics of this
batch, not running ones. A buffer holds each task once.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from engine.config import SelfPlay
from engine.messages import Completion, Request
from engine.selfplay.buffer import Offer, Pools
from engine.selfplay.context import draw_context
from engine.selfplay.grading import grade, validate
from engine.selfplay.input_use import ignores_input, returns_input
from engine.selfplay.judge import Judge
from engine.selfplay.programs import strip
from engine.selfplay.prompter import Prompter
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.redraw import redraw
from engine.selfplay.structure import structure
from engine.selfplay.task import Kind, Task
from engine.support.activity import Activity


class Rollout(Struct):
    """One response, with the token ids of its prompt."""

    prompt: Sequence[int]
    completion: Completion
    text: str
    correct: bool | None = None  # None for a proposal, and for a solution with no readable answer
    right_but_for_tags: bool = False  # looked into only if probes need no tags


class Proposal(Struct):
    """A proposer's response, with either the valid `task` that it made or the `reason` why it made none."""

    rollout: Rollout
    references: list[Task]
    task: Task | None = None
    reason: Reason | None = None
    ignores_input: bool = False  # whether its program works, and gives the same output on other inputs
    structure: str | None = None  # of a valid program that the proposer wrote itself


class Episode(Struct):
    """A proposal, and the attempts to solve a task."""

    proposal: Proposal | None  # None only with proposing off
    attempted: Task  # the proposed task if it is valid, else one from the buffer
    solutions: list[Rollout]  # by index, never by finishing order
    judge: Judge  # for a custom reward, which may run more programs
    probed: bool = True  # whether it got all of the probes, which a repeat with a fixed reward does not need

    @property
    def task(self) -> Task | None:
        """The valid task that this episode proposed."""
        return self.proposal.task if self.proposal else None

    def success_rate(self) -> float | None:
        """The share of probes that solved the proposed task, or None if there is no valid one."""
        if self.task is None:
            return None
        solved = [bool(probe.correct or probe.right_but_for_tags) for probe in self.solutions]
        return sum(solved) / len(solved)

    def offer(self) -> Offer | None:
        """What it has for the buffer. A repeat that was not probed stays one, whatever has been evicted."""
        return Offer(self.task, self.success_rate()) if self.task and self.probed else None

    def measured_rate(self) -> float | None:
        """The success rate, if it rests on all of the probes."""
        return self.success_rate() if self.probed else None


class Game(Struct):
    """Plays episodes. `step` only tells the samplers how urgent a request is."""

    settings: SelfPlay
    judge: Judge
    prompter: Prompter
    sample: Callable[[Request], Awaitable[list[Completion]]]
    activity: Activity
    repeats_have_fixed_reward: bool = False

    async def play(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Episode:
        settings = self.settings
        proposal = await self.propose(kind, pools, step, rng) if settings.propose else None
        if proposal and proposal.task:
            task = proposal.task
            is_settled = self.repeats_have_fixed_reward and task in pools[kind.name]
            attempts = settings.solver_samples if is_settled else settings.probes
        else:
            task = rng.choice(pools[kind.name] or [kind.identity])
            with self.activity.episode_in("validating"):
                task = await self._redrawn(kind, task, rng) or task
            attempts = settings.solver_samples
        solutions = await self.solve(kind, task, attempts, step, rng)
        return Episode(proposal, task, solutions, self.judge, probed=attempts == settings.probes)

    async def propose(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Proposal:
        form = kind.propose[self.settings.style]
        context = draw_context(kind, pools, self.settings, rng)
        with self.activity.episode_in("proposing"):
            prompt = await self.prompter.to_propose(context)
            while not self.prompter.fits(prompt):
                context.shorten()
                prompt = await self.prompter.to_propose(context)
            [rollout] = await self._roll_out(prompt, form.stop, 1, step, rng)
        proposal = Proposal(rollout, context.references)
        try:
            draft = context.complete(form.read(context.opening + rollout.text, self.settings))
            with self.activity.episode_in("validating"):
                task = await self._redrawn(kind, draft, rng) or await self.admit(kind, draft)
                proposal.ignores_input = await ignores_input(self.judge, kind, task)
        except Rejected as rejection:
            return replace(proposal, reason=rejection.reason)
        if "ignores_input" in self.settings.reject and proposal.ignores_input:
            return replace(proposal, reason=Reason.IGNORES_INPUT)
        if "returns_input" in self.settings.reject and returns_input(self.judge, kind, task):
            return replace(proposal, reason=Reason.RETURNS_INPUT)
        return replace(proposal, task=task, structure=None if kind.builds_on else structure(task.program))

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
        counted = answers
        if not self.settings.probes_need_tags:
            counted = [form.read_despite_tags(rollout.text, self.settings) for rollout in rollouts]
        with self.activity.episode_in("grading"):
            verdicts = await grade(self.judge, kind, task, counted, self.settings.answers_must_run)
        return [
            replace(rollout, right_but_for_tags=bool(right))
            if answer is None
            else replace(rollout, correct=right)
            for rollout, answer, right in zip(rollouts, answers, verdicts, strict=True)
        ]

    async def _redrawn(self, kind: Kind, draft: Task, rng: Random) -> Task | None:
        """The task with random inputs, if the settings ask for those and it is valid with them."""
        if self.settings.redraw_inputs:
            with suppress(Rejected):
                return await self.admit(kind, redraw(draft, rng))
        return None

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
        texts = await self.prompter.tokenizer.decode_all([done.tokens for done in completions])
        return [Rollout(prompt, done, text) for done, text in zip(completions, texts, strict=True)]
