"""`azr plan`: a run on a virtual clock."""

import math
from pathlib import Path

from engine.commands.configs import ConfigSource, load_config
from engine.config_file import Overrides
from engine.errors import AzrError
from engine.planning.plan import Plan, make_plan
from engine.store.run import RunLike, open_run


def plan(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    gpus: int | None = None,
    card: str | None = None,
    memory: float | None = None,
    like: RunLike | None = None,
    rates: Path | str | None = None,
) -> Plan:
    """Predicts a run's step time and memory, and picks how it shares the GPUs. Every time is simulated.

    Args:
        config: A preset's name, a TOML file, or a run.
        overrides: Settings by dotted key.
        gpus: How many GPUs to plan for. By default those visible, or else 8.
        card: The GPUs' name. By default the visible one, or else H100.
        memory: The gigabytes of each GPU, for a card that azr does not know.
        like: A past run of the same model on the same hardware, to take lengths and rates from.
        rates: The output of `python -m bench learner-gpu --json`, to take the learner's rate from.
    """
    for name, value in (("gpus", gpus), ("memory", memory)):
        if value is not None and not 0 < value < math.inf:
            raise AzrError(f"{name} must be above 0, not {value}.")
    return make_plan(
        load_config(config, overrides),
        gpus=gpus,
        card=card,
        memory_gb=memory,
        like=open_run(like) if like is not None else None,
        rates=Path(rates) if rates else None,
    )
