"""A run's Prometheus metrics. They are read on the scraper's thread, so the run only keeps counters."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pynvml
from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.config import Config
from engine.node.gpus import Gpu
from engine.selfplay.judge import Reason
from engine.support.activity import PARTS, Activity, bottleneck

_KIND = ("kind",)
_BATCH = ("kind", "role")
# Gauges of the last step: name, the summary's field, labels, help.
_LAST_STEP = (
    ("step_duration_seconds", "seconds", (), "Time that the last step took."),
    ("sync_duration_seconds", "sync_seconds", (), "Time that the samplers took to load the last version."),
    ("lag_versions", "max_lag", (), "Age of the oldest trained token."),
    ("gradient_norm", "grad_norm", (), "Norm of the gradient before clipping."),
    ("mfu_ratio", "mfu", (), "The learner's share of its GPUs' peak FLOP/s while it computes."),
    ("new_task_ratio", "new_task_rate", (), "Share of proposals that were valid and new."),
    ("reward", "reward", _BATCH, "Mean reward."),
    ("response_tokens", "response_tokens", _BATCH, "Mean length of a response."),
    ("truncated_ratio", "truncated", _BATCH, "Share of responses cut off at the limit."),
    ("entropy_nats", "entropy", _BATCH, "Mean entropy of the policy at a token."),
    ("clipped_ratio", "clipped", _BATCH, "Share of tokens whose ratio was clipped."),
    (
        "logprob_mismatch_nats",
        "mismatch",
        _BATCH,
        "Mean distance of the learner's logprob from the sampler's, staleness included.",
    ),
    ("kl_nats", "kl", _BATCH, "KL divergence from the starting model, if tethered."),
    ("valid_ratio", "valid", _KIND, "Share of proposals that passed the gates."),
    ("solve_ratio", "solve_rate", _KIND, "Share of trained solutions that were right."),
    ("rejected_proposals", "rejections", ("kind", "reason"), "Invalid proposals."),
    ("learnability_tasks", "learnability", ("kind", "band"), "Valid tasks, by how many probes solved them."),
    ("buffer_tasks", "buffer_size", _KIND, "Tasks in the buffer."),
    ("program_complexity", "complexity", _KIND, "Mean cognitive complexity of sampled programs."),
    (
        "edit_distance_ratio",
        "edit_distance",
        _KIND,
        "Mean distance of sampled programs from their references.",
    ),
    ("program_comments", "comments", _KIND, "Mean comments in a sampled program."),
    ("answer_diversity_ratio", "answer_diversity", _KIND, "Distinct outputs, as a share of valid tasks."),
)
_JOB_BUCKETS = (0.002, 0.005, 0.02, 0.1, 0.5, 2, 10, 60)


class Metrics(Collector):
    """Every label takes its values from the config or from a fixed list, never from model text."""

    def __init__(
        self,
        config: Config,
        kinds: Sequence[str],
        categories: Sequence[str],
        activity: Activity,
        restarts: Mapping[str, int],
        gpus: Sequence[Gpu],
    ) -> None:
        self._config = config
        self._kinds = kinds
        self._activity = activity
        self._restarts = restarts
        self._gpus = gpus
        self._last: dict[str, Any] = {}
        self._last_time = time.time()
        self._totals: Counter[str] = Counter()
        self.flags = Counter(dict.fromkeys(categories, 0))
        self.scores: dict[str, float] = {}
        self._jobs = Histogram(
            "azr_sandbox_job_duration_seconds",
            "Time of a job, with its wait.",
            buckets=_JOB_BUCKETS,
            registry=None,
        )

    def observe(self, summary: dict[str, Any]) -> None:
        # A reason that did not occur is a 0, not a gap.
        rejections = {kind: dict.fromkeys(Reason, 0) | seen for kind, seen in summary["rejections"].items()}
        self._last = summary | {"rejections": rejections}
        self._last_time = time.time()
        self._totals.update(trained=summary["trained_tokens"], skipped=summary["grad_norm"] is None)

    @contextmanager
    def sandbox_job(self) -> Iterator[None]:
        start = time.perf_counter()
        with self._activity.busy["sandbox"]:
            yield
        self._jobs.observe(time.perf_counter() - start)

    def collect(self) -> Iterator[Metric]:
        activity = self._activity
        last = self._last
        shares = self._activity.shares()
        for name, field, labels, line in _LAST_STEP:
            yield _family(name, line, last.get(field), labels)
        box = activity.busy["sandbox"]
        size = self._config.selfplay.batch_size
        slowest = bottleneck(shares)
        fill = {kind: activity.finished.get((activity.steps_done, kind), 0) / size for kind in self._kinds}
        scores = dict(self.scores)
        yield _family(
            "fresh_mismatch_nats",
            "Distance of a sampler's logprobs from the learner's, on the same version.",
            {self._config.dtype: last.get("fresh_mismatch")},
            ["precision"],
        )
        yield _family("steps_finished", "Steps finished.", activity.steps_done)
        yield _family("steps_planned", "Steps that the run is to take.", activity.steps)
        yield _family("last_step_timestamp_seconds", "When the last step finished.", self._last_time)
        yield _family("busy_ratio", "Share of recent time that a part had work.", shares, ["part"])
        yield _family(
            "bottleneck", "1 for the part that limits the run.", {p: p == slowest for p in PARTS}, ["part"]
        )
        yield _family("open_episodes", "Episodes in each stage.", dict(activity.episodes), ["stage"])
        yield _family("batch_fill_ratio", "Finished share of the next step's episodes.", fill, _KIND)
        yield _family("sandbox_queued_jobs", "Jobs that wait for a slot.", max(0, box.inside - box.capacity))
        yield _family("evaluation_pass_ratio", "pass@1 at the last evaluation.", scores, ["suite"])
        yield _family("sampled_tokens_total", "Tokens sampled.", activity.tokens)
        yield _family("trained_tokens_total", "Tokens that the learner ran.", self._totals["trained"])
        yield _family(
            "skipped_updates_total", "Updates with a gradient that was not finite.", self._totals["skipped"]
        )
        yield _family("retries_total", "Requests sent again.", activity.retries)
        yield _family("restarts_total", "Parts started again.", {"learner": 0, **self._restarts}, ["part"])
        yield _family("flags_total", "Responses flagged.", dict(self.flags), ["category"])
        yield from self._jobs.collect()
        yield from self._of_gpus()

    def _of_gpus(self) -> Iterator[Metric]:
        for name, line, read in (
            ("utilization_ratio", "Share of time with a kernel running.", _utilization),
            ("memory_used_bytes", "Memory in use.", lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used),
            ("power_watts", "Power drawn.", lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        ):
            readings = {}
            for gpu in self._gpus:
                with suppress(pynvml.NVMLError):  # Not every card, or slice of one, reports everything.
                    readings[gpu.id] = read(gpu.handle)
            yield _family(f"gpu_{name}", line, readings, ["gpu"])


def _utilization(gpu: object) -> Any:
    return pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100


def flatten(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    """The numbers in nested dicts, each with the keys that lead to it. A batch's name counts as two."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flatten(inner, (*path, *key.rsplit("/", 1)))
    elif isinstance(value, int | float):
        yield path, float(value)


def _family(name: str, line: str, value: Any, labels: Sequence[str] = ()) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        f"azr_{name}", line, labels=labels
    )
    for path, number in flatten(value):
        family.add_metric(path, number)
    return family
