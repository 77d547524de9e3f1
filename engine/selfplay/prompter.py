"""Turns a kind's forms into the token ids that the model gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.config import Config, SelfPlay
from engine.errors import AzrError
from engine.selfplay.context import ProposerContext
from engine.selfplay.frame import Frame, TextCodec
from engine.selfplay.task import Kind, Task
from sandbox import PURE_MODULES


def importable(config: Config) -> tuple[str, ...]:
    """The modules that programs may import."""
    return (*PURE_MODULES, *config.sandbox.extra_modules)


@dataclass
class Prompter:
    """Makes the prompts of both roles, in the style in use."""

    settings: SelfPlay
    tokenizer: TextCodec
    modules: Sequence[str]  # what programs may import

    def __post_init__(self) -> None:
        self._frame = Frame.of(self.settings)

    @classmethod
    def of(cls, config: Config, tokenizer: TextCodec) -> Prompter:
        return cls(config.selfplay, tokenizer, importable(config))

    async def to_propose(self, context: ProposerContext) -> Sequence[int]:
        form = context.kind.propose[self.settings.style]
        text = form.render(
            self.settings,
            modules=self.modules,
            references=context.references,
            helpers=context.helpers,
            signature=context.signature,
        )
        return await self._encode(text + context.opening)

    async def to_solve(self, kind: Kind, task: Task) -> Sequence[int]:
        form = kind.solve[self.settings.style]
        return await self._encode(form.render(self.settings, modules=self.modules, task=task))

    def fits(self, prompt: Sequence[int]) -> bool:
        return len(prompt) <= self.settings.max_prompt_tokens

    async def check_limits(self, kind: Kind) -> None:
        """Makes sure that the identity task fits, since every other fallback ends there."""
        context = ProposerContext(kind, [kind.identity])
        prompts = [await self.to_propose(context), await self.to_solve(kind, kind.identity)]
        for signature in self.settings.signatures:
            context.ask_for(signature, self.settings.style)
            prompts.append(await self.to_propose(context))
        for prompt in prompts:
            if not self.fits(prompt):
                raise AzrError(
                    f"The shortest {kind.name} prompts take {len(prompt)} tokens. "
                    "Raise selfplay.max_prompt_tokens well above that."
                )

    async def _encode(self, text: str) -> Sequence[int]:
        if self.settings.style == "compact":
            return await self.tokenizer.encode(text)
        return await self._frame.encode(self.tokenizer, text)
