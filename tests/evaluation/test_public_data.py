"""Against the publishers' own data and verdicts. `soak` takes every row, and the rest a few."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from engine.evaluation.scores import grade_suite
from engine.evaluation.suites import load_suite
from engine.selfplay.grading import grade, validate
from engine.selfplay.judge import Judge
from engine.selfplay.kinds import KINDS
from engine.selfplay.reasons import Rejected
from engine.selfplay.task_file import read_seeds
from engine.support.concurrency import each
from engine.support.files import read_json_lines
from sandbox import Settings, open_sandbox

DATA = Path(__file__).parents[3] / "shared/data"
pytestmark = [
    pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data"),
    pytest.mark.parametrize("limit", [6, pytest.param(None, marks=pytest.mark.soak)]),
]


@pytest.mark.parametrize(("suite", "mode"), [("cruxeval-i", "input"), ("cruxeval-o", "output")])
async def test_codellamas_answers_get_the_official_score(suite, mode, limit):
    official = json.loads((DATA / f"eval/cruxeval-codellama-7b-{mode}.json").read_text())
    loaded = load_suite(f"{suite}={DATA}/eval/cruxeval.jsonl", limit)
    answers = {problem.id: official["raw_generations"][problem.id] for problem in loaded.problems}
    result = await grade_suite(loaded, answers, Settings())
    theirs = official["raw_scored_generations"]
    differing = {
        name: (answers[name], ours, theirs[name])
        for name, ours in result.by_problem.items()
        if ours != theirs[name]
    }
    print(suite, result.score().as_json(), differing, file=sys.stderr)
    assert (
        abs(result.score().as_json()["pass@1"] - official["pass_at_1"]) < 0.1
        if limit is None
        else not differing
    )


@pytest.mark.parametrize(("suite", "file"), [("humaneval+", "HumanEvalPlus"), ("mbpp+", "MbppPlus")])
async def test_reference_solutions_pass_and_broken_copies_fail(suite, file, limit):
    path, answers = DATA / f"eval/{file}.jsonl.gz", {}
    loaded = load_suite(f"{suite}={path}", limit)
    for problem, (_, row) in zip(loaded.problems, read_json_lines(path, dict), strict=False):
        whole, entry = row["prompt"] * (suite == "humaneval+") + row["canonical_solution"], row["entry_point"]
        # Right on the first input, and then always the same.
        stuck = (
            f"{whole}\nseen = []\ndef {entry}(*given, real={entry}):\n    global {entry}\n    {entry} = real"
        )
        answers[problem.id] = [
            whole,
            f"{stuck}\n    seen.append(seen[0] if seen else real(*given))\n    return seen[0]",
        ]
    verdicts = (await grade_suite(loaded, answers, Settings())).by_problem
    odd = {name: given for name, given in verdicts.items() if given != [True, False]}
    assert odd == ({"Mbpp/164": [True, True]} if "Mbpp/164" in verdicts else {})


@pytest.mark.parametrize("suite", ["math500", "aime24", "aime25", "amc23", "minerva", "olympiadbench"])
async def test_gold_answers_pass_and_shifted_ones_fail(suite, limit):
    loaded = load_suite(f"{suite}={DATA}/eval/{suite.replace('minerva', 'minerva_math')}.jsonl", limit)
    golds = [problem.checks for problem in loaded.problems]
    answers = {
        problem.id: [
            loaded.extract(rf"So \boxed{{{gold}}}.", problem) for gold in (golds[index], golds[index - 1])
        ]
        for index, problem in enumerate(loaded.problems)
    }
    verdicts = (await grade_suite(loaded, answers, Settings(namespaces=False, landlock=False))).by_problem
    # A neighbour's answer may happen to be the same.
    same = {
        name: re.sub(r"^x=|\.0$", "", ours) == re.sub(r"^x=|\.0$", "", other)
        for name, (ours, other) in answers.items()
    }
    assert {name: answers[name] for name, given in verdicts.items() if given != [True, same[name]]} == {}


async def test_each_valid_seed_passes_with_its_own_answer(limit):
    entries = [
        entry for path in sorted(DATA.glob("seeds/*")) for entry in list(read_seeds(path, KINDS))[:limit]
    ]

    async def outcome(entry):
        try:
            task = await validate(judge, entry.kind, entry.draft)
        except Rejected as rejection:
            return entry.kind.name, rejection.reason.value
        own = {"deduction": task.outputs[0], "abduction": task.inputs[0], "induction": task.program}
        assert await grade(judge, entry.kind, task, [own[entry.kind.name]]) == [True], task
        return entry.kind.name, "valid"

    async with open_sandbox(Settings()) as box:
        judge = Judge(box)
        counts = Counter(await each(outcome, entries))
    print(sorted(counts.items()), file=sys.stderr)
    assert sum(counts[kind, "valid"] for kind in KINDS) > 0.8 * len(entries)
