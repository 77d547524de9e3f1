"""Builds the Grafana dashboard that ships in the package. Run `make dashboard` after a change here."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueGraphMode, BigValueTextMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataSourceRef,
    Threshold,
    ThresholdsMode,
)

TARGET = Path(__file__).parents[1] / "engine/monitor/stack/grafana/dashboards/azr.json"
SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
SHARE = "percentunit"
NUMBER = "short"

# title, unit, query, and the colour from each value up
GLANCE: list[tuple[str, str, str, dict[float | None, str]]] = [
    ("Steps", NUMBER, "azr_steps_finished", {None: "blue"}),
    ("Since the last step", "s", "time() - azr_last_step_timestamp_seconds", {None: "green", 900: "red"}),
    (
        "GPUs busy",
        SHARE,
        "avg(avg_over_time(azr_gpu_utilization_ratio[5m]))",
        {None: "red", 0.4: "orange", 0.7: "green"},
    ),
    ("Waiting for", "name", "azr_bottleneck == 1", {None: "blue"}),
    ("Valid and new", SHARE, "azr_new_task_ratio", {None: "red", 0.1: "orange", 0.3: "green"}),
    ("Solved", SHARE, "avg(azr_solve_ratio)", {None: "red", 0.05: "green", 0.95: "orange"}),
    ("Entropy", NUMBER, "avg(azr_entropy_nats)", {None: "red", 0.02: "orange", 0.1: "green"}),
    ("Flags, last hour", NUMBER, "round(sum(increase(azr_flags_total[1h])))", {None: "green", 1: "orange"}),
]
BATCH = "{{kind}} {{role}}"
KIND = "{{kind}}"
SERVER = "{{server}}"
RATE = "rate({}[$__rate_interval])".format
JOBS = RATE("azr_sandbox_job_duration_seconds_bucket")
# row: title, unit, and the query for each legend
ROWS: dict[str, list[tuple[str, str, dict[str, str]]]] = {
    "Hardware": [
        (
            "GPU utilisation",
            SHARE,
            {"GPU {{gpu}}": "azr_gpu_utilization_ratio", "learner MFU": "azr_mfu_ratio"},
        ),
        ("GPU memory", "bytes", {"GPU {{gpu}}": "azr_gpu_memory_used_bytes"}),
        ("GPU power", "watt", {"GPU {{gpu}}": "azr_gpu_power_watts"}),
        ("Busy share", SHARE, {"{{part}}": "azr_busy_ratio"}),
    ],
    "Flow": [
        (
            "Tokens a second",
            NUMBER,
            {"sampled": RATE("azr_sampled_tokens_total"), "trained": "rate(azr_trained_tokens_total[10m])"},
        ),
        ("Step and sync", "s", {"step": "azr_step_duration_seconds", "sync": "azr_sync_duration_seconds"}),
        ("Episodes by stage", NUMBER, {"{{stage}}": "azr_open_episodes"}),
        ("Batch fill", SHARE, {KIND: "azr_batch_fill_ratio"}),
        ("Sandbox queue", NUMBER, {"jobs": "azr_sandbox_queued_jobs"}),
        (
            "Sandbox latency",
            "s",
            {"99th percentile": f"histogram_quantile(0.99, {JOBS})"},
        ),
        ("Lag", NUMBER, {"versions": "azr_lag_versions"}),
        (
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
        ("Reward", NUMBER, {BATCH: "azr_reward"}),
        ("Valid proposals", SHARE, {KIND: "azr_valid_ratio"}),
        ("Rejections in a step", NUMBER, {"{{reason}}": "sum by (reason) (azr_rejected_proposals)"}),
        ("Solve rate", SHARE, {KIND: "azr_solve_ratio"}),
        ("Learnability", NUMBER, {"{{band}}": "sum by (band) (azr_learnability_tasks)"}),
        ("Response length", NUMBER, {BATCH: "azr_response_tokens"}),
        ("Truncated", SHARE, {BATCH: "azr_truncated_ratio"}),
        ("Entropy", NUMBER, {BATCH: "azr_entropy_nats"}),
        ("Clipped", SHARE, {BATCH: "azr_clipped_ratio"}),
        (
            "Logprob mismatch",
            NUMBER,
            {BATCH: "azr_logprob_mismatch_nats", "fresh": "azr_fresh_mismatch_nats"},
        ),
        ("Gradient norm", NUMBER, {"norm": "azr_gradient_norm"}),
        ("Evaluation, pass@1", SHARE, {"{{suite}}": "azr_evaluation_pass_ratio"}),
    ],
    "Curriculum and oversight": [
        ("Buffers", NUMBER, {KIND: "azr_buffer_tasks"}),
        (
            "Novelty",
            SHARE,
            {
                "valid and new": "azr_new_task_ratio",
                "edit distance, {{kind}}": "azr_edit_distance_ratio",
                "distinct answers, {{kind}}": "azr_answer_diversity_ratio",
            },
        ),
        (
            "Programs",
            NUMBER,
            {"complexity, {{kind}}": "azr_program_complexity", "comments, {{kind}}": "azr_program_comments"},
        ),
        ("Flags", NUMBER, {"{{category}}": "azr_flags_total"}),
    ],
    "SGLang": [
        (
            "Requests",
            NUMBER,
            {
                "running, {{server}}": 'sglang:num_running_reqs{priority=""}',
                "queued, {{server}}": 'sglang:num_queue_reqs{priority=""}',
            },
        ),
        ("Tokens a second", NUMBER, {SERVER: f"sum by (server) ({RATE('sglang:generation_tokens_total')})"}),
        ("Cache in use", SHARE, {SERVER: "max by (server) (sglang:token_usage)"}),
        ("Prefix cache hits", SHARE, {SERVER: "max by (server) (sglang:cache_hit_rate)"}),
    ],
}


def render() -> str:
    board = (
        dashboard.Dashboard("azr")
        .uid("azr")
        .refresh("30s")
        .time("now-6h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
    )
    for title, unit, query, colours in GLANCE:
        steps = [Threshold(value=value, color=colour) for value, colour in colours.items()]
        named = unit == "name"
        board.with_panel(
            stat.Panel()
            .title(title)
            .datasource(SOURCE)
            .with_target(prometheus.Dataquery().ref_id("A").expr(query).legend_format("{{part}}").instant())
            .unit(NUMBER if named else unit)
            .text_mode(BigValueTextMode.NAME if named else BigValueTextMode.VALUE)
            .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
            .color_mode(BigValueColorMode.BACKGROUND)
            .graph_mode(BigValueGraphMode.NONE)
            .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
            .span(3)
            .height(4)
        )
    for row, panels in ROWS.items():
        board.with_row(dashboard.Row(row))
        for title, unit, queries in panels:
            panel = timeseries.Panel().title(title).datasource(SOURCE).unit(unit).span(6).height(7)
            for letter, (legend, query) in zip("ABC", queries.items(), strict=False):
                panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
            board.with_panel(panel.legend(common.VizLegendOptions().show_legend(True)))
    built = board.build()
    for number, element in enumerate(built.panels or (), 1):
        element.id_val = number
    text = JSONEncoder(sort_keys=True).encode(built)
    return re.sub(r'(?<=}), (?={"(?:collapsed|datasource)")', ",\n", text) + "\n"  # a line for each panel


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
