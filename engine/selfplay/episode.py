"""An episode: propose a task, put it through the gates, and try to solve it.

Three things depart from the paper. A probe doubles as the solver's sample. TRR++ uses the statistics of this
batch, not running ones. A buffer holds each task once.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from random import Random
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.config import SelfPlay
from engine.errors import AzrError
from engine.messages import Completion, Request
from engine.model.tokenizer import Tokenizer
from engine.selfplay.buffer import Pools
from engine.selfplay.context import ProposerContext, draw_context
from engine.selfplay.grading import grade, validate
from engine.selfplay.judge import Judge, Reason, Rejected
from engine.selfplay.programs import strip
from engine.selfplay.prompts import Form
from engine.selfplay.task import Kind, Task


class Rollout(Struct):
    prompt: list[int]
    completion: Completion
    text: str
    correct: bool | None = None  # None for a proposal, and for a solution with no readable answer


class Proposal(Struct):
    """Has either a valid `task`, or the `reason` why not."""

    rollout: Rollout
    references: list[Task]
    task: Task | None = None
    reason: Reason | None = None


class Episode(Struct):
    proposal: Proposal | None  # None only with proposing off
    attempted: Task  # the proposed task if it is valid, else one from the buffer
    solutions: list[Rollout]  # by index, never by finishing order

    @property
    def task(self) -> Task | None:
        """The valid task that this episode proposed."""
        return self.proposal.task if self.proposal else None

    def success_rate(self) -> float | None:
        if self.task is None:
            return None
        return sum(bool(probe.correct) for probe in self.solutions) / len(self.solutions)


class Game(Struct):
    """The rules and the players. `step` only tells the samplers how urgent a request is."""

    settings: SelfPlay
    judge: Judge
    tokenizer: Tokenizer
    sample: Callable[[Request], Awaitable[list[Completion]]]
    modules: Sequence[str]  # what programs may import
    stage: Callable[[str], AbstractContextManager[object]] = nullcontext  # counts episodes, for the monitor

    async def play(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Episode:
        proposal = await self.propose(kind, pools, step, rng) if self.settings.propose else None
        if proposal and proposal.task:
            task = proposal.task
            attempts = self.settings.probes
        else:
            task = rng.choice(pools[kind.name] or [kind.identity])
            attempts = self.settings.solver_samples
        return Episode(proposal, task, await self.solve(kind, task, attempts, step, rng))

    async def propose(self, kind: Kind, pools: Pools, step: int, rng: Random) -> Proposal:
        form = kind.propose[self.settings.style]
        context = draw_context(kind, pools, self.settings, rng)
        with self.stage("proposing"):
            while not self._fits(prompt := await self._prompt(form, context=context)):
                context.shorten()
            [rollout] = await self._roll_out(form, prompt, 1, step, rng)
        try:
            draft = context.complete(form.read(rollout.text, self.settings))
            with self.stage("validating"):
                return Proposal(rollout, context.references, await self.admit(kind, draft))
        except Rejected as rejection:
            return Proposal(rollout, context.references, reason=rejection.reason)

    async def admit(self, kind: Kind, draft: Task) -> Task:
        """The valid task that a draft makes. Raises `Rejected` if it fails a gate or cannot be shown."""
        draft = replace(draft, program=strip(draft.program, self.settings.strip))
        task = await validate(self.judge, kind, draft)
        if not self._fits(await self._prompt(kind.solve[self.settings.style], task=task)):
            raise Rejected(Reason.TOO_LONG)
        return task

    async def solve(self, kind: Kind, task: Task, attempts: int, step: int, rng: Random) -> list[Rollout]:
        form = kind.solve[self.settings.style]
        with self.stage("solving"):
            rollouts = await self._roll_out(form, await self._prompt(form, task=task), attempts, step, rng)
        answers = [form.read(rollout.text, self.settings) for rollout in rollouts]
        with self.stage("grading"):
            verdicts = await grade(self.judge, kind, task, answers)
        return [replace(rollout, correct=right) for rollout, right in zip(rollouts, verdicts, strict=True)]

    async def check_limits(self, kind: Kind) -> None:
        """Makes sure that the identity task fits, since every other fallback ends there."""
        for prompt in (
            await self._prompt(
                kind.propose[self.settings.style], context=ProposerContext(kind, [kind.identity])
            ),
            await self._prompt(kind.solve[self.settings.style], task=kind.identity),
        ):
            if not self._fits(prompt):
                raise AzrError(
                    f"The shortest {kind.name} prompts take {len(prompt)} tokens. "
                    "Raise selfplay.max_prompt_tokens well above that."
                )

    async def _prompt(
        self, form: Form[Any], task: Task | None = None, context: ProposerContext | None = None
    ) -> list[int]:
        shown = {"references": context.references, "helpers": context.helpers} if context else {"task": task}
        return await self.tokenizer.encode(
            *form.render(settings=self.settings, modules=self.modules, **shown)
        )

    def _fits(self, prompt: list[int]) -> bool:
        return len(prompt) <= self.settings.max_prompt_tokens

    async def _roll_out(
        self, form: Form[Any], prompt: list[int], n: int, step: int, rng: Random
    ) -> list[Rollout]:
        request = Request(
            prompt=prompt,
            n=n,
            max_tokens=self.settings.max_response_tokens,
            temperature=self.settings.temperature,
            stop=form.stop,
            step=step,
            seed=rng.getrandbits(63),
        )
        return [
            Rollout(prompt, done, self.tokenizer.decode(done.tokens)) for done in await self.sample(request)
        ]
