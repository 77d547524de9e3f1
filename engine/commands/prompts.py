"""`azr prompts`: each prompt, exactly as the model gets it."""

from collections.abc import Sequence
from random import Random

from msgspec import Struct

from engine.commands.configs import ConfigSource, load_config
from engine.config import Role
from engine.config_file import Overrides
from engine.model.folder import fetch_tokenizer
from engine.model.tokenizer import Tokenizer
from engine.selfplay.context import draw_context
from engine.selfplay.plugins import load_kinds
from engine.selfplay.prompter import Prompter
from engine.selfplay.seeding import first_pools
from engine.support.threads import run_in_thread


class Prompt(Struct):
    """A prompt, with its special tokens spelled out."""

    kind: str
    role: Role
    tokens: int
    text: str


def prompts(config: ConfigSource, overrides: Overrides = ()) -> list[Prompt]:
    """Each kind's prompts for both roles, as they are before any seed: around the identity task.

    Args:
        config: A preset's name, a TOML file, or a run.
        overrides: Settings by dotted key.
    """
    loaded = load_config(config, overrides)
    play = loaded.selfplay
    kinds = load_kinds(play)
    tokenizer = Tokenizer(fetch_tokenizer(loaded.model), play.chat)
    prompter = Prompter.of(loaded, tokenizer)
    pools = first_pools(play, kinds)

    def spelled(kind: str, role: Role, ids: Sequence[int]) -> Prompt:
        [text] = tokenizer.spell_out([ids])
        return Prompt(kind, role, len(ids), text)

    async def make_all() -> list[Prompt]:
        made = []
        for name, kind in kinds.items():
            if play.propose:
                context = draw_context(kind, pools, play, Random(loaded.seed))
                made.append(spelled(name, "propose", await prompter.to_propose(context)))
            made.append(spelled(name, "solve", await prompter.to_solve(kind, kind.identity)))
        return made

    return run_in_thread(make_all)
