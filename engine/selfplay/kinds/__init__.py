"""The task kinds, one to a file."""

from engine.selfplay.kinds.abduction import ABDUCTION
from engine.selfplay.kinds.deduction import DEDUCTION
from engine.selfplay.kinds.error import ERROR
from engine.selfplay.kinds.induction import INDUCTION

KINDS = {kind.name: kind for kind in (DEDUCTION, ABDUCTION, INDUCTION, ERROR)}
