"""Whole runs of a scripted model with the real sandbox, replayed through the metrics into the alert rules."""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from random import Random

import pytest

from engine.config import Config, SelfPlay
from engine.evaluation.families import read_families
from engine.messages import Completion, Update, Weights
from engine.model.tokenizer import Tokenizer
from engine.monitor import stack
from engine.monitor.metrics import Metrics
from engine.selfplay.batches import Outcome, Round, Scorer
from engine.selfplay.buffer import Buffers
from engine.selfplay.episode import Game
from engine.selfplay.judge import Judge
from engine.selfplay.kinds import KINDS
from engine.selfplay.prompter import Prompter
from engine.store.summary import Conditions, summarize
from engine.support.activity import Activity
from sandbox import Settings, open_sandbox
from tests.monitor.test_prometheus import needs_prometheus, promtool

FAMILIES = list(read_families(Path(__file__).parents[2] / "bench/tuning.toml").values())
CONFIG = Config("none", selfplay=SelfPlay(("deduction",), "compact", batch_size=8, probes=2))
CONDITIONS = Conditions(
    precision="float32", peak_flops=None, samplers=1, useful_share=0, busy_seconds={}, bottleneck="sampler"
)


def constant(rng):
    return f"def f(x):\n    return {rng.choice(['3', '[3]', '3 + 1', '-3 * 2'])}", repr(
        f"fresh {rng.random()}"
    )


def renamed(rng):
    name = f"x{rng.randrange(999)}"
    return f"def f({name}):\n    return {name} + {rng.randrange(999)}", "1"


def varied(rng):
    task = rng.choice(FAMILIES).draw("deduction", rng)
    return task.program, task.input


async def play(tokenizer, judge, propose, steps):
    """Each step's summary. Of a task's two probes, the first is right."""
    rng = Random(0)
    replies = []

    async def sample(request):
        return [Completion(await tokenizer.encode(text), [0.0], [0], False) for text in replies.pop(0)]

    game = Game(CONFIG.selfplay, judge, Prompter.of(CONFIG, tokenizer), sample, Activity())
    kind = KINDS["deduction"]
    buffers = Buffers(CONFIG, {kind.name: []})
    scorer = Scorer(CONFIG)
    for step in range(steps):
        episodes = []
        for _ in range(CONFIG.selfplay.batch_size):
            program, arguments = propose(rng)
            [output] = await judge.outputs(program, [arguments])
            replies += [[f"{program.removeprefix('def f(')}\nprint(f({arguments}))"], [output, "None"]]
            episodes.append(await game.play(kind, {kind.name: []}, step, rng))
        new = buffers.commit(step, kind.name, [episode.offer() for episode in episodes])
        batches = (await scorer.proposer(kind, episodes, new, []), await scorer.solver(kind, episodes))
        rounds = {kind.name: Round(episodes, new, *batches, buffer_size=0)}
        yield summarize(Outcome(step, rounds, Update(), Weights(0, "", {}), 60, 0, 0), CONDITIONS, {})


@needs_prometheus
@pytest.mark.parametrize(("propose", "fires"), [(constant, True), (renamed, True), (varied, False)])
async def test_a_collapse_trips_the_alert_though_its_tasks_are_valid_and_new(tiny, tmp_path, propose, fires):
    metrics = Metrics("run", CONFIG, Activity())
    series = defaultdict(list)
    async with open_sandbox(Settings(workers=1)) as box:
        async for summary in play(Tokenizer(tiny), Judge(box), propose, steps=6):
            assert summary.new_task_rate > 0.6
            metrics.observe(summary)
            for family in metrics.collect():
                if len(family.samples) == 1:
                    series[family.samples[0].name].append(str(family.samples[0].value))
    firing = {
        "expr": 'count(ALERTS{alertname="AzrCollapse",alertstate="firing"})',
        "eval_time": "5m",
        "exp_samples": [{"labels": "{}", "value": 1}] if fires else [],
    }
    inputs = [{"series": name, "values": " ".join(values)} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    shutil.copy(Path(stack.__file__).with_name("alerts.yml"), tmp_path)
    (tmp_path / "replay.yml").write_text(json.dumps({"rule_files": ["alerts.yml"], "tests": [test]}))
    promtool("test", "rules", "replay.yml", cwd=tmp_path)
