"""What fits where, which layout is chosen, and what a user is told."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import azr
from engine.config_file import load
from engine.errors import AzrError
from engine.model.shape import QWEN
from engine.node.cards import CARDS
from engine.planning.choice import settle_layout, weigh_layouts
from engine.planning.costs import Hardware
from engine.planning.layouts import fitting_layouts, with_layout
from engine.planning.simulation import Simulation
from engine.planning.workload import Workload

SCALE = (Path(__file__).parents[2] / "docs/scale.md").read_text()
ROWS = re.findall(r"^\| [\d.]+B (?:in full|with LoRA) \|.*", SCALE, re.MULTILINE)


def case(size, card, gpus, *settings):
    config = load("paper", [f"model=Qwen/Qwen2.5-Coder-{size}", *settings])
    return config, Hardware.by_datasheet(QWEN[size], CARDS[card], gpus)


def case_of(row):
    size, method, gpus, card = re.match(r"\| (\S+) (.+?) \| (\d+) . (.+?) \|", row).groups()
    return case(size, card, int(gpus), f"learner.lora_rank={16 if 'LoRA' in method else 0}")


def row_of(row, layout, hardware):
    """The row as it should read, for this layout."""
    memory = hardware.plan_memory(layout)
    predicted = Simulation(layout, hardware, Workload()).run()
    cells = [
        f"{predicted.placement}, width {predicted.tensor_parallel}",
        f"{hardware.least_memory(layout) / 1e9:.1f}",
        f"{sum(memory.rank_parts.values()) / 1e9:.0f}",
        f"{round(memory.sampler.cache_tokens, -3):,}",
        f"{predicted.step_seconds:,.0f}",
        f"{predicted.useful_share:.0%}",
    ]
    return " | ".join([*row.split(" | ")[:2], *cells]) + " |"


@pytest.mark.parametrize("row", [*ROWS[:1], *(pytest.param(row, marks=pytest.mark.soak) for row in ROWS[1:])])
def test_the_table_of_what_fits_where_is_true(row):
    config, hardware = case_of(row)
    placement, width = re.search(r"(split|turns), width (\d)", row).groups()
    layout = with_layout(config, placement, hardware.gpus, int(width))
    assert layout in fitting_layouts(config, hardware)
    assert row == row_of(row, layout, hardware)


@pytest.mark.soak
@pytest.mark.parametrize("row", ROWS)
def test_the_table_has_the_layouts_that_azr_chooses(row):
    config, hardware = case_of(row)
    assert row == row_of(row, settle_layout(config, hardware), hardware)


def test_the_table_has_the_smallest_nodes():
    listed = {
        " | ".join(row.strip("| ").split(" | ")[:2]).replace("\N{MULTIPLICATION SIGN}", "x") for row in ROWS
    }
    assert listed >= {
        "7B with LoRA | 1 x H100",
        "3B in full | 1 x H100",
        "1.5B with LoRA | 1 x L4",
        "7B in full | 2 x H200",
    }


@settings(max_examples=150)
@given(
    size=st.sampled_from(list(QWEN)),
    gigabytes=st.integers(8, 200),
    gpus=st.integers(1, 8),
    lora_rank=st.sampled_from([0, 16]),
    backend=st.sampled_from(["sglang", "builtin"]),
    response=st.sampled_from([64, 1024, 8096]),
)
def test_no_plan_gives_out_more_than_a_gpu_has(size, gigabytes, gpus, lora_rank, backend, response):
    chosen = (
        f"learner.lora_rank={lora_rank}",
        f"sampler.backend={backend}",
        f"selfplay.max_response_tokens={response}",
    )
    config, hardware = case(size, "H100", gpus, *chosen)
    hardware.card = replace(hardware.card, memory=gigabytes * 1e9)
    for layout in fitting_layouts(config, hardware):
        plan = hardware.plan_memory(layout)
        rank = plan.rank.limit + plan.rank_parts["CUDA"]
        sampler = plan.sampler.limit + plan.sampler_parts["CUDA"]
        assert (rank + sampler if layout.takes_turns else max(rank, sampler)) <= gigabytes * 1e9 + 1
        assert rank >= sum(plan.rank_parts.values()) - 1
        assert plan.sampler.cache_tokens >= layout.selfplay.longest


@pytest.mark.parametrize(
    ("size", "card", "gpus", "lora_rank", "remedies"),
    [
        ("7B", "H100", 1, 0, ["LoRA", "3 GPUs"]),
        ("14B", "H100", 4, 0, ["LoRA", "6 GPUs"]),
        ("7B", "A100 40GB", 1, 16, ["shorter responses", "2 GPUs"]),
        ("7B", "A100 40GB", 1, 0, ["LoRA", "7 GPUs"]),
    ],
)
def test_what_does_not_fit_is_refused_with_changes_that_work(size, card, gpus, lora_rank, remedies):
    config, hardware = case(size, card, gpus, f"learner.lora_rank={lora_rank}")
    with pytest.raises(AzrError) as refusal:
        settle_layout(config, hardware)
    needed, advice = re.fullmatch(
        r"This run needs ([\d.]+) GB .* It fits with (.*)\.", str(refusal.value)
    ).groups()
    for gigabytes, fits in ((float(needed), True), (float(needed) - 0.1, False)):
        larger = replace(hardware, card=replace(hardware.card, memory=gigabytes * 1e9))
        assert bool(fitting_layouts(config, larger)) == fits
    offered = advice.split(", or with ")
    assert [remedy.partition(" (")[0] for remedy in offered] == remedies
    for remedy in offered:
        more = re.fullmatch(r"(\d+) GPUs", remedy)
        changes = re.findall(r"[\w.]+ = \d+", remedy)
        assert fitting_layouts(
            *case(size, card, int(more[1]) if more else gpus, f"learner.lora_rank={lora_rank}", *changes)
        )


def test_both_placements_and_every_width_are_weighed_unless_the_config_fixes_them():
    def weighed(*settings):
        layouts = fitting_layouts(*case("14B", "H200", 8, *settings))
        return {(layout.placement, layout.sampler.tensor_parallel) for layout in layouts}

    splits = {("split", width) for width in (1, 2, 4)}
    turns = {("turns", width) for width in (1, 2, 4, 8)}
    assert weighed() == splits | turns
    assert weighed("placement=turns") == turns
    assert weighed("placement=split") == weighed("learner.ranks=4") == weighed("sampler.servers=1") == splits
    assert weighed("sampler.tensor_parallel=2") == {("split", 2), ("turns", 2)}


def test_train_follows_the_plan():
    config, hardware = case("7B", "H100", 4, "selfplay.batch_size=2")
    weighed = weigh_layouts(config, hardware, Workload())
    assert {entry.layout.placement for entry in weighed} == {"split", "turns"}
    assert weighed[0].prediction.step_seconds == min(entry.prediction.step_seconds for entry in weighed)
    assert settle_layout(config, hardware) == weighed[0].layout


@pytest.mark.parametrize(
    ("options", "basis"),
    [
        ({"card": "l4"}, "1 x L4 of 24 GB"),
        ({"card": "A100", "memory": 40}, "1 x A100 of 40 GB"),
        ({"card": "Mine", "memory": 20}, "1 x Mine of 20 GB, taken to be as fast as an A100"),
        ({"memory": 20}, "1 x GPU of 20 GB"),
        ({"card": "T4", "memory": 32}, "1 x T4 of 32 GB, on the built-in sampler"),
    ],
)
def test_one_gpu_of_any_card_is_planned_for(options, basis):
    chosen = {"model": "Qwen/Qwen2.5-1.5B", "learner.lora_rank": 16, "selfplay.batch_size": 2, "max_lag": 0}
    plan = azr.plan("paper", chosen | {"selfplay.kinds": ["deduction"]}, gpus=1, **options)
    assert plan.basis.startswith(basis)
    assert plan.placement == "turns"
    assert 0 < plan.useful_share < 1


def test_a_plan_says_where_it_has_no_cost_model(tiny_models):
    chosen = {"selfplay.batch_size": 2, "selfplay.kinds": ["deduction"], "max_lag": 0}
    hybrid, dense = (
        azr.plan("paper", chosen | {"model": str(tiny_models(family))}, gpus=1)
        for family in ("qwen3_5", "qwen2")
    )
    assert "no cost model" in hybrid.basis
    assert "no cost model" not in dense.basis
    assert hybrid.rank_gb["transient"] > dense.rank_gb["transient"]


def test_no_lag_is_advised_whose_adapters_would_not_fit():
    config, hardware = case("7B", "H100", 1, "learner.lora_rank=128", "selfplay.batch_size=2")
    least = hardware.least_memory(with_layout(config, "turns", ranks=1))
    chosen = {"learner.lora_rank": 128, "selfplay.batch_size": 2}
    assert azr.plan("paper", chosen, gpus=1, memory=least / 1e9 + 0.1).lags == []


def test_an_unknown_card_needs_its_memory():
    with pytest.raises(AzrError, match=r"no figures for the card H10\. Did you mean H100.*--memory"):
        azr.plan("paper", card="H10")


def test_the_command_plans_offline_and_fails_only_if_nothing_fits(azr):
    small = ["--set=selfplay.batch_size=2", "--gpus=1"]
    plan = json.loads(azr("plan", "paper-3b", *small, "--json").stdout)
    assert [(row["placement"], row["ranks"], row["servers"]) for row in plan["splits"]] == [("turns", 1, 1)]
    assert plan["lags"][-1]["step_seconds"] < plan["step_seconds"]
    assert plan["options"].keys() == {"selfplay.probes = 4", "An FP8 cache"}
    refused = azr("plan", "paper", *small, "--card=L4")
    assert refused.returncode == 1
    assert "GB on one GPU, and has 24" in refused.stderr


def test_a_past_run_gives_its_lengths_and_rates_to_either_placement(lottery, tmp_path):
    past = azr.train(lottery, tmp_path / "past")
    split, turns = (azr.plan(past, {"placement": placement}, like=past) for placement in ("auto", "turns"))
    assert split.basis == "CPU, with lengths and rates from past"
    assert (split.placement, turns.placement) == ("split", "turns")
    assert split.options['placement = "turns"'].step_seconds == turns.step_seconds
