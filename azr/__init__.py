"""Absolute Zero self-play: train, evaluate, check tasks and read runs. docs/api.md is the reference.

Each name loads on first use, so reading a run never waits for what training needs.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.commands.check import CheckResult, check
    from engine.commands.doctor import doctor
    from engine.commands.evaluate import evaluate
    from engine.commands.export import export
    from engine.commands.plan import plan
    from engine.commands.prompts import Prompt, prompts
    from engine.commands.report import report
    from engine.commands.train import train
    from engine.config import Config, Role, SelfPlay
    from engine.errors import AzrError, Interrupted
    from engine.evaluation.result import SuiteScore
    from engine.messages import Completion
    from engine.planning.plan import Plan
    from engine.selfplay.custom_reward import Reward
    from engine.selfplay.episode import Episode, Proposal, Rollout
    from engine.selfplay.fences import blocks
    from engine.selfplay.judge import Judge
    from engine.selfplay.kinds import KINDS
    from engine.selfplay.kinds.triplet import proposer_forms
    from engine.selfplay.prompts import Form, last_block, whole_line
    from engine.selfplay.reasons import Reason, Rejected
    from engine.selfplay.task import Kind, Task
    from engine.store.records import EvaluationRecord, FlagRecord, RolloutRecord, StepSummary, TaskRecord
    from engine.store.run import Run, open_run
    from sandbox import NotData, SandboxError, read, write

__all__ = [
    "KINDS",
    "AzrError",
    "CheckResult",
    "Completion",
    "Config",
    "Episode",
    "EvaluationRecord",
    "FlagRecord",
    "Form",
    "Interrupted",
    "Judge",
    "Kind",
    "NotData",
    "Plan",
    "Prompt",
    "Proposal",
    "Reason",
    "Rejected",
    "Reward",
    "Role",
    "Rollout",
    "RolloutRecord",
    "Run",
    "SandboxError",
    "SelfPlay",
    "StepSummary",
    "SuiteScore",
    "Task",
    "TaskRecord",
    "blocks",
    "check",
    "doctor",
    "evaluate",
    "export",
    "last_block",
    "open_run",
    "plan",
    "prompts",
    "proposer_forms",
    "read",
    "report",
    "train",
    "whole_line",
    "write",
]

_NAMES_BY_MODULE = {
    "engine.commands.check": ["CheckResult", "check"],
    "engine.commands.doctor": ["doctor"],
    "engine.commands.evaluate": ["evaluate"],
    "engine.commands.export": ["export"],
    "engine.commands.plan": ["plan"],
    "engine.commands.prompts": ["Prompt", "prompts"],
    "engine.commands.report": ["report"],
    "engine.commands.train": ["train"],
    "engine.config": ["Config", "Role", "SelfPlay"],
    "engine.errors": ["AzrError", "Interrupted"],
    "engine.evaluation.result": ["SuiteScore"],
    "engine.messages": ["Completion"],
    "engine.planning.plan": ["Plan"],
    "engine.selfplay.custom_reward": ["Reward"],
    "engine.selfplay.episode": ["Episode", "Proposal", "Rollout"],
    "engine.selfplay.fences": ["blocks"],
    "engine.selfplay.judge": ["Judge"],
    "engine.selfplay.kinds": ["KINDS"],
    "engine.selfplay.kinds.triplet": ["proposer_forms"],
    "engine.selfplay.prompts": ["Form", "last_block", "whole_line"],
    "engine.selfplay.reasons": ["Reason", "Rejected"],
    "engine.selfplay.task": ["Kind", "Task"],
    "engine.store.records": ["EvaluationRecord", "FlagRecord", "RolloutRecord", "StepSummary", "TaskRecord"],
    "engine.store.run": ["Run", "open_run"],
    "sandbox": ["NotData", "SandboxError", "read", "write"],
}

if not TYPE_CHECKING:  # A type checker would otherwise take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'azr' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
