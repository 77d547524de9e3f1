"""Builds the Grafana dashboard that ships in the package. Run `make dashboard` after a change here."""

import re
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueGraphMode, BigValueTextMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataSourceRef,
    Threshold,
    ThresholdsMode,
    VariableRefresh,
)

TARGET = Path(__file__).parents[1] / "engine/monitor/stack/grafana/dashboards/azr.json"
SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
RUN_SELECTOR = 'run="$run"'
METRIC = re.compile(r"\b(?P<name>azr_\w+|sglang:\w+)(?:\{(?P<selectors>[^}]*)\})?")

# Grafana's units
SHARE = "percentunit"
NUMBER = "short"
SECONDS = "s"

# Legends
BATCH = "{{kind}} {{role}}"
KIND = "{{kind}}"
SERVER = "{{server}}"
GPU = "GPU {{gpu}}"


class Tile(NamedTuple):
    """One large figure, at the top of the dashboard."""

    title: str
    unit: str
    query: str
    colours: dict[float | None, str]  # from each value up; None is below them all
    shows_part: bool = False  # whether it shows the series' `part` label in place of its value
    span: int = 3  # of the row's 24


class Graph(NamedTuple):
    """A panel of lines over time."""

    title: str
    unit: str
    queries: dict[str, str]  # by legend


def rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


JOB_RATES = rate("azr_sandbox_job_duration_seconds_bucket")

TILES = [
    Tile("Steps", NUMBER, "azr_steps_finished", colours={None: "blue"}, span=2),
    Tile(
        "Since the last step",
        SECONDS,
        "time() - azr_last_step_timestamp_seconds",
        colours={None: "green", 900: "red"},
    ),
    Tile("Useful work", SHARE, "azr_useful_work_ratio", colours={None: "red", 0.3: "orange", 0.55: "green"}),
    Tile(
        "GPUs busy",
        SHARE,
        "avg(avg_over_time(azr_gpu_utilization_ratio[5m]))",
        colours={None: "red", 0.4: "orange", 0.7: "green"},
    ),
    Tile("Waiting for", NUMBER, "azr_bottleneck == 1", colours={None: "blue"}, shows_part=True),
    Tile("Learnable", SHARE, "azr_learnable_ratio", colours={None: "red", 0.1: "orange", 0.25: "green"}),
    Tile(
        "Solved", SHARE, "avg(azr_solve_ratio)", colours={None: "red", 0.05: "green", 0.95: "orange"}, span=2
    ),
    Tile(
        "Entropy",
        NUMBER,
        "avg(azr_entropy_nats)",
        colours={None: "red", 0.02: "orange", 0.1: "green"},
        span=2,
    ),
    Tile(
        "Flags, last hour",
        NUMBER,
        "round(sum(increase(azr_flags_total[1h])))",
        colours={None: "green", 1: "orange"},
    ),
]
ROWS = {
    "Hardware": [
        Graph("GPU utilisation", SHARE, {GPU: "azr_gpu_utilization_ratio", "learner MFU": "azr_mfu_ratio"}),
        Graph("GPU memory", "bytes", {GPU: "azr_gpu_memory_used_bytes"}),
        Graph("GPU power", "watt", {GPU: "azr_gpu_power_watts"}),
        Graph("Busy share", SHARE, {"{{part}}": "azr_busy_ratio", "useful work": "azr_useful_work_ratio"}),
    ],
    "Flow": [
        Graph(
            "Tokens a second",
            NUMBER,
            {"sampled": rate("azr_sampled_tokens_total"), "trained": "rate(azr_trained_tokens_total[10m])"},
        ),
        Graph(
            "Step and sync",
            SECONDS,
            {"step": "azr_step_duration_seconds", "sync": "azr_sync_duration_seconds"},
        ),
        Graph("Episodes by stage", NUMBER, {"{{stage}}": "azr_open_episodes"}),
        Graph("Batch fill", SHARE, {KIND: "azr_batch_fill_ratio"}),
        Graph("Sandbox queue", NUMBER, {"jobs": "azr_sandbox_queued_jobs"}),
        Graph("Sandbox latency", SECONDS, {"99th percentile": f"histogram_quantile(0.99, {JOB_RATES})"}),
        Graph("Lag", NUMBER, {"versions": "azr_lag_versions"}),
        Graph(
            "Faults",
            NUMBER,
            {
                "retries": "azr_retries_total",
                "restarts of {{part}}": "azr_restarts_total",
                "skipped updates": "azr_skipped_updates_total",
            },
        ),
    ],
    "Learning": [
        Graph("Reward", NUMBER, {BATCH: "azr_reward"}),
        Graph("Custom reward's figures", NUMBER, {"{{name}}, " + BATCH: "azr_reward_figure"}),
        Graph("Valid proposals", SHARE, {KIND: "azr_valid_ratio"}),
        Graph("Rejections in a step", NUMBER, {"{{reason}}": "sum by (reason) (azr_rejected_proposals)"}),
        Graph("Solve rate", SHARE, {KIND: "azr_solve_ratio"}),
        Graph("Learnability", NUMBER, {"{{band}}": "sum by (band) (azr_learnability_tasks)"}),
        Graph("Response length", NUMBER, {BATCH: "azr_response_tokens"}),
        Graph("Truncated", SHARE, {BATCH: "azr_truncated_ratio"}),
        Graph("Malformed", SHARE, {BATCH: "azr_malformed_ratio"}),
        Graph("Entropy", NUMBER, {BATCH: "azr_entropy_nats"}),
        Graph("Clipped", SHARE, {BATCH: "azr_clipped_ratio"}),
        Graph(
            "Logprob mismatch",
            NUMBER,
            {BATCH: "azr_logprob_mismatch_nats", "fresh": "azr_fresh_mismatch_nats"},
        ),
        Graph("Gradient norm", NUMBER, {"norm": "azr_gradient_norm"}),
        Graph("Learning rate", "sci", {"rate": "azr_learning_rate"}),
        Graph("Evaluation, pass@1", SHARE, {"{{suite}}": "azr_evaluation_pass_ratio"}),
    ],
    "Curriculum and oversight": [
        Graph("Buffers", NUMBER, {KIND: "azr_buffer_tasks"}),
        Graph(
            "Novelty",
            SHARE,
            {
                "valid and new": "azr_new_task_ratio",
                "edit distance, {{kind}}": "azr_edit_distance_ratio",
                "distinct answers, {{kind}}": "azr_answer_diversity_ratio",
            },
        ),
        Graph(
            "Collapse",
            SHARE,
            {
                "learnable tasks": "azr_learnable_ratio",
                "distinct programs": "azr_distinct_program_ratio",
                "programs that ignore their input": "azr_ignores_input_ratio",
            },
        ),
        Graph(
            "Programs",
            NUMBER,
            {"complexity, {{kind}}": "azr_program_complexity", "comments, {{kind}}": "azr_program_comments"},
        ),
        Graph("Flags", NUMBER, {"{{category}}": "azr_flags_total"}),
    ],
    "SGLang": [
        Graph(
            "Requests",
            NUMBER,
            {
                "running, {{server}}": 'sglang:num_running_reqs{priority=""}',
                "queued, {{server}}": 'sglang:num_queue_reqs{priority=""}',
            },
        ),
        Graph(
            "Tokens a second", NUMBER, {SERVER: f"sum by (server) ({rate('sglang:generation_tokens_total')})"}
        ),
        Graph("Cache in use", SHARE, {SERVER: "max by (server) (sglang:token_usage)"}),
        Graph("Prefix cache hits", SHARE, {SERVER: "max by (server) (sglang:cache_hit_rate)"}),
    ],
}


def render() -> str:
    """The dashboard as JSON, with a line for each panel."""
    board = (
        dashboard.Dashboard("azr")
        .uid("azr")
        .refresh("30s")
        .time("now-6h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
        .with_variable(run_variable())
    )
    for tile in TILES:
        board.with_panel(tile_panel(tile))
    for title, graphs in ROWS.items():
        board.with_row(dashboard.Row(title))
        for graph in graphs:
            board.with_panel(graph_panel(graph))
    built = board.build()
    for number, panel in enumerate(built.panels or (), start=1):
        panel.id_val = number
    text = JSONEncoder(sort_keys=True).encode(built)
    between_panels = r'(?<=}), (?={"(?:collapsed|datasource)")'
    return re.sub(between_panels, ",\n", text) + "\n"


def run_variable() -> dashboard.QueryVariable:
    """The menu that picks one of the runs in the time range."""
    return (
        dashboard.QueryVariable("run")
        .label("Run")
        .datasource(SOURCE)
        .query("label_values(azr_steps_finished, run)")
        .multi(False)
        .include_all(False)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def tile_panel(tile: Tile) -> stat.Panel:
    steps = [Threshold(value=value, color=colour) for value, colour in tile.colours.items()]
    return (
        stat.Panel()
        .title(tile.title)
        .datasource(SOURCE)
        .with_target(run_query(tile.query, legend="{{part}}", letter="A").instant())
        .unit(tile.unit)
        .text_mode(BigValueTextMode.NAME if tile.shows_part else BigValueTextMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(BigValueColorMode.BACKGROUND)
        .graph_mode(BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .span(tile.span)
        .height(4)
    )


def graph_panel(graph: Graph) -> timeseries.Panel:
    panel = (
        timeseries.Panel()
        .title(graph.title)
        .datasource(SOURCE)
        .unit(graph.unit)
        .legend(common.VizLegendOptions().show_legend(True))
        .span(6)
        .height(7)
    )
    for index, (legend, query) in enumerate(graph.queries.items()):
        panel.with_target(run_query(query, legend=legend, letter=ascii_uppercase[index]))
    return panel


def run_query(query: str, *, legend: str, letter: str) -> prometheus.Dataquery:
    """A panel's query, with every metric in it narrowed to the chosen run."""
    return prometheus.Dataquery().ref_id(letter).expr(METRIC.sub(select_run, query)).legend_format(legend)


def select_run(metric: re.Match[str]) -> str:
    selectors = [RUN_SELECTOR]
    if metric["selectors"]:
        selectors.append(metric["selectors"])
    return metric["name"] + "{" + ", ".join(selectors) + "}"


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
