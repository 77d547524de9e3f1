"""Absolute Zero self-play: train, evaluate, check tasks and read runs. docs/api.md is the reference.

Each name loads on first use, so reading a run never waits for what training needs.
"""

lazy from engine.commands.check import CheckResult, check
lazy from engine.commands.doctor import doctor
lazy from engine.commands.evaluate import evaluate
lazy from engine.commands.export import export
lazy from engine.commands.plan import plan
lazy from engine.commands.prompts import Prompt, prompts
lazy from engine.commands.report import report
lazy from engine.commands.train import train
lazy from engine.config import Config, Role, SelfPlay
lazy from engine.errors import AzrError, Interrupted
lazy from engine.evaluation.result import SuiteScore
lazy from engine.messages import Completion
lazy from engine.planning.plan import Plan
lazy from engine.selfplay.custom_reward import Reward
lazy from engine.selfplay.episode import Episode, Proposal, Rollout
lazy from engine.selfplay.fences import blocks
lazy from engine.selfplay.judge import Judge
lazy from engine.selfplay.kinds import KINDS
lazy from engine.selfplay.kinds.triplet import proposer_forms
lazy from engine.selfplay.prompts import Form, last_block, whole_line
lazy from engine.selfplay.reasons import Reason, Rejected
lazy from engine.selfplay.task import Kind, Task
lazy from engine.store.records import EvaluationRecord, FlagRecord, RolloutRecord, StepSummary, TaskRecord
lazy from engine.store.run import Run, open_run
lazy from sandbox import NotData, SandboxError, read, write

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
