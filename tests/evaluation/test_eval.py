"""`azr eval`, and its statistics."""

import json
from itertools import combinations
from statistics import fmean

import pytest

from azr import SuiteScore
from engine.evaluation.scores import Verdicts, averages, paired, pass_at, wilson
from engine.evaluation.suites import SUITES

PROBLEMS = [
    {"id": f"é{n}", "code": "def f(x):\n    return x * 'é'", "input": str(n), "output": repr(n * "é")}
    for n in range(4)
]


def write_lines(path, rows, ending="\n", encoding="utf-8"):
    path.write_bytes(ending.join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding))


def test_pass_at_k_is_the_mean_over_all_subsets():
    outcomes = [True] * 2 + [False] * 5
    for k in range(1, 8):
        assert pass_at(k, 7, 2) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


def test_wilsons_interval():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0, 30) == pytest.approx((0, 0.1135), abs=1e-4)


def test_a_gain_is_measured_problem_by_problem():
    ours, theirs = (Verdicts("s", {str(n): [n < right] for n in range(100)}) for right in (60, 50))
    figures = ours.score(theirs)
    assert (figures.baseline, figures.gain, figures.gain_interval) == (50, 10, (3.72, 15.89))


@pytest.mark.parametrize("gains", [[0], [0] * 100, [1], [1] * 50, [-1] * 3, [0.25] * 40])
def test_a_paired_interval_holds_the_gain_and_has_a_width(gains):
    low, high = paired(gains)
    assert -1 <= low <= fmean(gains) <= high <= 1
    assert high - low > 0.03


def test_the_papers_averages_need_all_their_suites():
    paper = [83.5, 69.6, 31.7, 72.6, 20.0, 10.0, 57.5, 36.4, 38.2]
    names = [name for name, suite in SUITES.items() if suite.average]
    results = [
        SuiteScore(suite=name, n=1, pass_at={1: value}) for name, value in zip(names, paper, strict=True)
    ]
    assert [round(result.pass_at[1], 1) for result in averages(results)] == [61.6, 39.1, 50.4]
    assert [result.suite for result in averages(results[:-1])] == ["code average"]


def test_ready_answers_score_the_same_however_the_files_were_saved(azr, tmp_path):
    answers = [{"id": row["id"], "answer": answer} for row in PROBLEMS for answer in ("'é'", None)]
    command = ("eval", "--suite=cruxeval-o=problems.jsonl", "--answers=answers.jsonl", "--json")
    for saved in (("\n", "utf-8"), ("\r\n\r\n", "utf-8-sig")):
        write_lines(tmp_path / "problems.jsonl", PROBLEMS, *saved)
        write_lines(tmp_path / "answers.jsonl", answers, *saved)
        result = json.loads(azr(*command).stdout)
        assert [result[key] for key in ("n", "pass@1", "pass@2", "format_loss")] == [4, 12.5, 25, 50]
    for rows, message in (
        (answers[2:], "no answer to 1 of the 4 problems, such as é0"),
        ([*answers, {"id": "x", "answer": "1"}], "answers.jsonl, line 9: cruxeval-o has no problem x"),
        ([{"id": "é0"}], "answers.jsonl, line 1: a line needs the field `answer` or `response`"),
    ):
        write_lines(tmp_path / "answers.jsonl", rows)
        assert message in azr(*command).stderr


def test_a_models_evaluation_resumes_and_its_answers_score_again(azr, tiny, tmp_path):
    write_lines(tmp_path / "problems.jsonl", PROBLEMS)
    suite = ("--suite=cruxeval-o=problems.jsonl", "--json")
    command = ("eval", tiny, *suite, "--samples=3", "--set=evaluation.max_tokens=6")
    assert json.loads(azr(*command, "--limit=3").stdout)["n"] == 3
    [saved] = tmp_path.glob("evals/*/cruxeval-o.jsonl")
    lines = [json.loads(line) for line in saved.read_bytes().splitlines()]
    kept = [line | {"answer": PROBLEMS[int(line["id"][1])]["output"]} for line in lines[:4]]
    saved.write_text("".join(json.dumps(line) + "\n" for line in kept) + '{"id": "cut sh')
    result = json.loads(azr(*command, "--baseline", tiny).stdout)
    assert (result["pass@1"], result["samples"], result["gain"]) == (33.33, 3, 0)
    assert len(saved.read_bytes().splitlines()) == 12
    assert json.loads(azr("eval", *suite, "--answers", saved).stdout).items() <= result.items()
