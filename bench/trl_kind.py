"""The plug-in through which `azr train` does TRL's work."""

from msgspec.structs import replace

from azr import Form
from bench.step_loads import reward
from engine.selfplay.episode import Episode, Rollout
from engine.selfplay.kinds.deduction import DEDUCTION

# Its prompt is the program's comment. Any response counts as the answer 1, and is graded.
_SOLVE: Form[str] = Form("{{ task.program.partition('# ')[2] }}", lambda *_: "1")
RECITAL = replace(DEDUCTION, name="recital", solve={"compact": _SOLVE})


def by_text(kind: str, role: str, episode: Episode, rollout: Rollout, tier: float) -> float:
    return reward(rollout.text)
