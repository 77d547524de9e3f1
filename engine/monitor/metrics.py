"""A run's Prometheus metrics. They are read on the scraper's thread, so the run only keeps counters."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import pynvml
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from engine.config import Config
from engine.node.gpus import Gpu
from engine.selfplay.reasons import Reason
from engine.store.records import StepSummary
from engine.support.activity import JOB_BUCKETS, PARTS, Activity

_KIND = ("kind",)
_BATCH = ("kind", "role")


class _StepGauge(NamedTuple):
    """A gauge that shows a figure of the last step."""

    name: str
    help: str
    read: Callable[[StepSummary], object]
    labels: tuple[str, ...] = ()


def _rejections(step: StepSummary) -> dict[str, dict[str, int]]:
    """A step's rejections, in which a reason that did not occur is a 0 and not a gap."""
    none = {reason.value: 0 for reason in Reason}
    return {kind: none | counts for kind, counts in step.rejections.items()}


_STEP_GAUGES = (
    _StepGauge("step_duration_seconds", "Time that the last step took.", lambda step: step.seconds),
    _StepGauge(
        "sync_duration_seconds",
        "Time that the samplers took to load the last version.",
        lambda step: step.sync_seconds,
    ),
    _StepGauge("lag_versions", "Age of the oldest trained token.", lambda step: step.max_lag),
    _StepGauge("gradient_norm", "Norm of the gradient before clipping.", lambda step: step.grad_norm),
    _StepGauge("learning_rate", "The last update's learning rate.", lambda step: step.learning_rate),
    _StepGauge(
        "mfu_ratio", "The learner's share of its GPUs' peak FLOP/s while it computes.", lambda step: step.mfu
    ),
    _StepGauge(
        "useful_work_ratio",
        "Share of the node's time that was useful work, over the last few steps.",
        lambda step: step.useful_share,
    ),
    _StepGauge(
        "new_task_ratio", "Share of proposals that were valid and new.", lambda step: step.new_task_rate
    ),
    _StepGauge(
        "learnable_ratio",
        "Share of valid tasks that some probes solved, but not all.",
        lambda step: step.learnable_share,
    ),
    _StepGauge(
        "distinct_program_ratio",
        "Programs that differ in more than names and constants, as a share of the valid ones.",
        lambda step: step.distinct_share,
    ),
    _StepGauge(
        "ignores_input_ratio",
        "Share of working programs whose output does not depend on their input.",
        lambda step: step.ignores_input_share,
    ),
    _StepGauge("reward", "Mean reward.", lambda step: step.reward, _BATCH),
    _StepGauge(
        "reward_figure",
        "Mean of a figure that the custom reward reports.",
        lambda step: step.reward_figures,
        (*_BATCH, "name"),
    ),
    _StepGauge("response_tokens", "Mean length of a response.", lambda step: step.response_tokens, _BATCH),
    _StepGauge(
        "truncated_ratio", "Share of responses cut off at the limit.", lambda step: step.truncated, _BATCH
    ),
    _StepGauge(
        "malformed_ratio", "Share of responses that could not be read.", lambda step: step.malformed, _BATCH
    ),
    _StepGauge("entropy_nats", "Mean entropy of the policy at a token.", lambda step: step.entropy, _BATCH),
    _StepGauge(
        "clipped_ratio", "Share of tokens whose ratio was clipped.", lambda step: step.clipped, _BATCH
    ),
    _StepGauge(
        "logprob_mismatch_nats",
        "Mean distance of the learner's logprob from the sampler's, staleness included.",
        lambda step: step.mismatch,
        _BATCH,
    ),
    _StepGauge(
        "fresh_mismatch_nats",
        "Distance of a sampler's logprobs from the learner's, on the same version.",
        lambda step: {step.precision: step.fresh_mismatch},
        ("precision",),
    ),
    _StepGauge(
        "kl_nats",
        "KL divergence from the starting model, under the KL penalty.",
        lambda step: step.kl,
        _BATCH,
    ),
    _StepGauge("valid_ratio", "Share of proposals that passed the gates.", lambda step: step.valid, _KIND),
    _StepGauge(
        "solve_ratio", "Share of trained solutions that were right.", lambda step: step.solve_rate, _KIND
    ),
    _StepGauge("rejected_proposals", "Invalid proposals.", _rejections, ("kind", "reason")),
    _StepGauge(
        "learnability_tasks",
        "Valid tasks, by how many probes solved them.",
        lambda step: step.learnability,
        ("kind", "band"),
    ),
    _StepGauge("buffer_tasks", "Tasks in the buffer.", lambda step: step.buffer_size, _KIND),
    _StepGauge(
        "program_complexity",
        "Mean cognitive complexity of sampled programs.",
        lambda step: step.complexity,
        _KIND,
    ),
    _StepGauge(
        "edit_distance_ratio",
        "Mean distance of sampled programs from their references.",
        lambda step: step.edit_distance,
        _KIND,
    ),
    _StepGauge("program_comments", "Mean comments in a sampled program.", lambda step: step.comments, _KIND),
    _StepGauge(
        "answer_diversity_ratio",
        "Distinct outputs, as a share of valid tasks.",
        lambda step: step.answer_diversity,
        _KIND,
    ),
)


class Metrics(Collector):
    """The metrics of the run called `run`, which every series carries as a label.

    Labels take their values from the user or from a fixed list, never from model text.
    """

    def __init__(
        self,
        run: str,
        config: Config,
        activity: Activity,
        *,
        kinds: Sequence[str] = (),
        categories: Sequence[str] = (),
        gpus: Sequence[Gpu] = (),
    ) -> None:
        self.run = run
        self.activity = activity
        self.flags = dict.fromkeys(categories, 0)
        self.scores: dict[str, float] = {}  # by suite
        self._config = config
        self._kinds = kinds
        self._gpus = gpus
        self._last_step: StepSummary | None = None
        self._last_step_time = time.time()
        self._trained_tokens = 0
        self._skipped_updates = 0

    def observe(self, summary: StepSummary) -> None:
        self._last_step = summary
        self._last_step_time = time.time()
        self._trained_tokens += summary.trained_tokens
        if summary.grad_norm is None:
            self._skipped_updates += 1

    def collect(self) -> Iterator[Metric]:
        step = self._last_step
        for gauge in _STEP_GAUGES:
            yield self._family(gauge.name, gauge.help, gauge.read(step) if step else None, gauge.labels)
        yield from self._of_the_moment()
        yield from self._totals()
        yield self._job_durations()
        yield from self._of_gpus()

    def _of_the_moment(self) -> Iterator[Metric]:
        activity = self.activity
        family = self._family
        yield family("steps_finished", "Steps finished.", activity.steps_done)
        yield family("steps_planned", "Steps that the run is to take.", self._config.steps)
        yield family("last_step_timestamp_seconds", "When the last step finished.", self._last_step_time)
        yield family("busy_ratio", "Share of recent time that a part had work.", activity.shares(), ["part"])
        limit = activity.bottleneck()
        is_limit = {part: part == limit for part in PARTS}
        yield family("bottleneck", "1 for the part that limits the run.", is_limit, ["part"])
        yield family("open_episodes", "Episodes in each stage.", dict(activity.episodes), ["stage"])
        size = self._config.selfplay.batch_size
        fill = {kind: activity.finished[activity.steps_done, kind] / size for kind in self._kinds}
        yield family("batch_fill_ratio", "Finished share of the next step's episodes.", fill, _KIND)
        box = activity.busy["sandbox"]
        yield family("sandbox_queued_jobs", "Jobs that wait for a slot.", max(0, box.inside - box.capacity))
        yield family("evaluation_pass_ratio", "pass@1 at the last evaluation.", dict(self.scores), ["suite"])

    def _totals(self) -> Iterator[Metric]:
        activity = self.activity
        family = self._family
        yield family("sampled_tokens_total", "Tokens sampled.", activity.tokens)
        yield family("trained_tokens_total", "Tokens that the learner ran.", self._trained_tokens)
        yield family("skipped_updates_total", "Updates whose gradient was not finite.", self._skipped_updates)
        yield family("retries_total", "Requests sent again.", activity.retries)
        yield family("restarts_total", "Parts started again.", {"learner": 0, **activity.restarts}, ["part"])
        yield family("flags_total", "Responses flagged.", dict(self.flags), ["category"])

    def _job_durations(self) -> Metric:
        name = "azr_sandbox_job_duration_seconds"
        histogram = HistogramMetricFamily(name, "Time of a job, with its wait.", labels=["run"])
        buckets = zip(map(floatToGoString, JOB_BUCKETS), accumulate(self.activity.jobs), strict=True)
        histogram.add_metric([self.run], list(buckets), self.activity.job_seconds)
        return histogram

    def _of_gpus(self) -> Iterator[Metric]:
        for name, help_text, read in (
            ("gpu_utilization_ratio", "Share of time with a kernel running.", _utilization),
            ("gpu_memory_used_bytes", "Memory in use.", _memory_used),
            ("gpu_power_watts", "Power drawn.", _power),
        ):
            readings = {}
            for gpu in self._gpus:
                with suppress(pynvml.NVMLError):  # Not every card, or slice of one, reports everything.
                    readings[gpu.id] = read(gpu)
            yield self._family(name, help_text, readings, ["gpu"])

    def _family(self, name: str, help_text: str, value: object, labels: Sequence[str] = ()) -> Metric:
        """A gauge or, by its name, a counter. `value` is a number, or dicts nested as deep as `labels`."""
        family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = family_type(f"azr_{name}", help_text, labels=["run", *labels])
        for path, number in flatten(value):
            family.add_metric([self.run, *path], number)
        return family


def flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    """The numbers in nested dicts, each with the keys that lead to it. A batch's name counts as two."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flatten(inner, (*path, *key.rsplit("/", 1)))
    elif isinstance(value, int | float):
        yield path, float(value)


def _utilization(gpu: Gpu) -> float:
    return float(pynvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu / 100)


def _memory_used(gpu: Gpu) -> float:
    return float(pynvml.nvmlDeviceGetMemoryInfo(gpu.handle).used)


def _power(gpu: Gpu) -> float:
    return float(pynvml.nvmlDeviceGetPowerUsage(gpu.handle) / 1000)
