"""Grades a suite's answers, and turns the verdicts into figures. All are in percent."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import AzrError, first
from engine.evaluation.answers import Answers
from engine.evaluation.suite import NeedsModule
from engine.evaluation.suites import SUITES, Loaded
from sandbox import Settings, open_sandbox

_Z = 1.96  # for 95% confidence
_WINDOW = 128  # answers graded at once
# The suites' tests are far larger than a task of self-play.
_LIMITS = {"memory_mb": 4096, "source_chars": 1 << 27, "output_chars": 1 << 26}


class Score(Struct):
    """A verdict for each answer to each problem. None: the response held no answer."""

    suite: str
    verdicts: dict[str, list[bool | None]]

    def rates(self, k: int = 1) -> list[float]:
        return [pass_at(k, len(given), given.count(True)) for given in self.verdicts.values()]

    def figures(self, baseline: "Score | None" = None) -> dict[str, Any]:
        samples = min(map(len, self.verdicts.values()))
        figures: dict[str, Any] = {"suite": self.suite, "n": len(self.verdicts), "samples": samples}
        for k in sorted({1, samples, *(k for k in (5, 10, *(4**i for i in range(2, 5))) if k < samples)}):
            figures[f"pass@{k}"] = _percent(rate := fmean(self.rates(k)))
            figures[f"pass@{k}_interval"] = [_percent(end) for end in wilson(rate, len(self.verdicts))]
        figures["format_loss"] = _percent(
            fmean(given.count(None) / len(given) for given in self.verdicts.values())
        )
        if baseline:
            # Both met the same problems, so the interval is of the differences problem by problem.
            gains = [ours - theirs for ours, theirs in zip(self.rates(), baseline.rates(), strict=True)]
            margin = _Z * stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else 1
            figures["baseline"] = _percent(fmean(baseline.rates()))
            figures["gain"] = _percent(fmean(gains))
            figures["gain_interval"] = [_percent(fmean(gains) + sign * margin) for sign in (-1, 1)]
        return figures


async def score(
    loaded: Loaded, answers: Answers, settings: Settings, tick: Callable[[], None] = lambda: None
) -> Score:
    """Identical answers to a problem are graded once. `tick` is called as the work goes on."""
    attempts = [
        (p, answer) for p in loaded.problems for answer in dict.fromkeys(answers[p.id]) if answer is not None
    ]
    right: dict[tuple[str, str | None], bool] = {}
    modules = loaded.suite.modules
    while len(right) < len(attempts):
        try:
            async with open_sandbox(replace(settings, extra_modules=modules, **_LIMITS)) as box:
                while window := attempts[len(right) : len(right) + _WINDOW]:
                    keys = [(problem.id, answer) for problem, answer in window]
                    right |= zip(keys, await loaded.suite.grade(box, window), strict=True)
                    tick()
        except* NeedsModule as needs:
            if (module := str(first(needs))) in modules:
                raise AzrError(f"The {loaded.suite.name} grader cannot load {module}.") from None
            modules += (module,)
    return Score(
        loaded.suite.name, {name: [right.get((name, a)) for a in given] for name, given in answers.items()}
    )


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def wilson(rate: float, problems: int) -> tuple[float, float]:
    """Counts problems, not samples. With several samples of each, it errs on the wide side."""
    weight = _Z**2 / problems
    margin = _Z * math.sqrt(rate * (1 - rate) / problems + weight / (4 * problems))
    return max(0, (rate + weight / 2 - margin) / (1 + weight)), min(
        1, (rate + weight / 2 + margin) / (1 + weight)
    )


def averages(results: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The paper's code, math and overall averages, each only if all of its suites were scored."""
    by_name = {result["suite"]: result for result in results}
    groups = {group: [s.name for s in SUITES.values() if s.average == group] for group in ("code", "math")}
    for group, names in {**groups, "overall": ["code average", "math average"]}.items():
        if all(name in by_name for name in names):
            parts = [by_name[name] for name in names]
            means: dict[str, float] = {
                k: round(fmean(p[k] for p in parts), 2)
                for k in ("pass@1", "baseline", "gain")
                if k in parts[0]
            }
            by_name[f"{group} average"] = {
                "suite": f"{group} average",
                "n": sum(p["n"] for p in parts),
                **means,
            }
            yield by_name[f"{group} average"]


def _percent(share: float) -> float:
    return round(100 * share, 2)
