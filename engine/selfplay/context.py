"""What the proposer is shown, and what its proposal takes over from that."""

import re
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from engine.config import SelfPlay, Style
from engine.selfplay.buffer import Pools
from engine.selfplay.reasons import Reason, Rejected
from engine.selfplay.task import Kind, Task

_MOST_HELPERS = 3
_CALL_OF_F = re.compile(r"(?<![\w.])f(?=\s*\()")


class ProposerContext(Struct):
    """What a proposer is shown. `helpers` are programs, renamed g_0 onward, that its own must call."""

    kind: Kind
    references: list[Task]
    helpers: list[str] = []
    signature: str | None = None  # the parameters that `f` is asked to take
    opening: str = ""  # the start of the proposal, which is written for the proposer

    def ask_for(self, signature: str, style: Style) -> None:
        """Sets the signature. A script that breaks off at `def f(` runs on through it."""
        self.signature = signature
        if style == "compact" and self.kind.propose[style].template.rstrip().endswith("def f("):
            self.opening = f"{signature}):\n    return"

    def shorten(self) -> None:
        """Drops the longest reference. The identity task, with no helpers, is known to fit."""
        if self.references in ([], [self.kind.identity]):
            self.helpers = []
            return
        self.references.remove(max(self.references, key=lambda task: len(repr(task))))
        self.references = self.references or [self.kind.identity]

    def complete(self, draft: Task | None) -> Task:
        """The draft with what it takes over. Raises `Rejected` if there is none, or it ignores a helper."""
        if draft is None:
            raise Rejected(Reason.FORMAT)
        if self.kind.builds_on:
            return replace(draft, program=self.references[0].program)
        for name in (f"g_{index}" for index in range(len(self.helpers))):
            called = re.search(rf"^[^#\n]*\b{name}\s*\(", draft.program, re.MULTILINE)
            redefined = re.search(rf"\bdef\s+{name}\b|\b{name}\s*=(?!=)", draft.program)
            if not called or redefined:
                raise Rejected(Reason.NOT_COMPOSITE)
        return replace(draft, program="\n\n".join([*self.helpers, draft.program]))


def draw_context(kind: Kind, pools: Pools, settings: SelfPlay, rng: Random) -> ProposerContext:
    """Draws the references, and any signature and helpers, for one proposal."""
    if kind.builds_on:
        sources = [pools[name] for name in kind.builds_on if pools.get(name)] or [[kind.identity]]
        [source] = rng.choices(sources, weights=[len(source) for source in sources])
        return ProposerContext(kind, [rng.choice(source)])
    pool = pools[kind.name]
    weights = None
    if pool and settings.reference_draw == "recent":
        weights = [task.born + 2 for task in pool]  # A seed, born at -1, weighs 1.
    drawn = rng.sample(pool, min(settings.references, len(pool)), counts=weights)
    context = ProposerContext(kind, list(dict.fromkeys(drawn)))
    if settings.signatures:
        context.ask_for(rng.choice(settings.signatures), settings.style)
    if settings.composite_rate and rng.random() < settings.composite_rate:
        plain = [task.program for task in pool if "def g_0" not in task.program]
        programs = rng.sample(plain, min(rng.randint(1, _MOST_HELPERS), len(plain)))
        context.helpers = [_CALL_OF_F.sub(f"g_{index}", program) for index, program in enumerate(programs)]
    return context
