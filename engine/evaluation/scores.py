"""Grades a suite's answers, and turns the verdicts into figures."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import AzrError, first
from engine.evaluation.answers import Answers
from engine.evaluation.result import Interval, SuiteScore
from engine.evaluation.suite import LoadedSuite, NeedsModule
from engine.evaluation.suites import SUITES
from sandbox import Settings, open_sandbox

_Z = 1.96  # for 95% confidence
_USUAL_KS = (1, 5, 10, 16, 64, 256)
_WINDOW = 128  # answers graded at once
# The suites' tests are far larger than a task of self-play.
_LIMITS = {"memory_mb": 4096, "source_chars": 1 << 27, "output_chars": 1 << 26}


class Verdicts(Struct):
    """Whether each answer to each problem of a suite is right. None: the response held no answer."""

    suite: str
    by_problem: dict[str, list[bool | None]]
    parts: dict[str, list[str]] = {}  # the problems of each

    def scores(self, baseline: Verdicts | None = None) -> list[SuiteScore]:
        """The whole suite's score, and then each part's."""
        by_part = [self._of(part).score(baseline and baseline._of(part)) for part in self.parts]
        return [self.score(baseline), *by_part]

    def _of(self, part: str) -> Verdicts:
        return Verdicts(f"{self.suite}:{part}", {name: self.by_problem[name] for name in self.parts[part]})

    def rates(self, k: int = 1) -> list[float]:
        """Each problem's pass@k."""
        return [pass_at(k, len(verdicts), verdicts.count(True)) for verdicts in self.by_problem.values()]

    def score(self, baseline: Verdicts | None = None) -> SuiteScore:
        problems = len(self.by_problem)
        samples = min(map(len, self.by_problem.values()))
        ks = [*(k for k in _USUAL_KS if k < samples), samples]
        rates = {k: fmean(self.rates(k)) for k in ks}
        unanswered = fmean(verdicts.count(None) / len(verdicts) for verdicts in self.by_problem.values())
        score = SuiteScore(
            suite=self.suite,
            n=problems,
            samples=samples,
            pass_at={k: _percent(rate) for k, rate in rates.items()},
            intervals={k: _percents(wilson(rate, problems)) for k, rate in rates.items()},
            format_loss=_percent(unanswered),
        )
        if baseline:
            # Both met the same problems, so the interval is of the differences problem by problem.
            gains = [ours - theirs for ours, theirs in zip(self.rates(), baseline.rates(), strict=True)]
            score.baseline = _percent(fmean(baseline.rates()))
            score.gain = _percent(fmean(gains))
            score.gain_interval = _percents(paired(gains))
        return score


async def grade_suite(
    loaded: LoadedSuite, answers: Answers, settings: Settings, tick: Callable[[], None] = lambda: None
) -> Verdicts:
    """Grades each distinct answer once, in a sandbox of its own. `tick` is called as the work goes on."""
    attempts = [
        (problem, answer)
        for problem in loaded.problems
        for answer in dict.fromkeys(answers[problem.id])
        if answer is not None
    ]
    right: dict[tuple[str, str | None], bool] = {}
    modules = loaded.modules
    while len(right) < len(attempts):
        if modules is not None:
            settings = replace(settings, extra_modules=modules, **_LIMITS)
        try:
            async with open_sandbox(settings) as box:
                while window := attempts[len(right) : len(right) + _WINDOW]:
                    keys = [(problem.id, answer) for problem, answer in window]
                    right |= zip(keys, await loaded.grade(box, window), strict=True)
                    tick()
        except* NeedsModule as needs:
            module = str(first(needs))
            if modules is None or module in modules:
                raise AzrError(f"The {loaded.name} grader cannot load {module}.") from None
            modules += (module,)
    by_problem = {name: [right.get((name, answer)) for answer in answers[name]] for name in answers}
    parts = defaultdict(list)
    for problem in loaded.problems:
        if problem.part:
            parts[problem.part].append(problem.id)
    return Verdicts(loaded.name, by_problem, dict(parts))


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def wilson(rate: float, problems: int) -> Interval:
    """Wilson's interval over problems. With several samples of each, it errs on the wide side."""
    weight = _Z**2 / problems
    centre = rate + weight / 2
    margin = _Z * math.sqrt(rate * (1 - rate) / problems + weight / (4 * problems))
    low = (centre - margin) / (1 + weight)
    high = (centre + margin) / (1 + weight)
    return max(0, low), min(1, high)


def paired(gains: Sequence[float]) -> Interval:
    """Agresti and Min's interval for the mean of differences, each from -1 to 1.

    It adds half a problem won, half a problem lost and one tied, so that it has a width even if all are tied.
    """
    count = len(gains) + 2
    centre = math.fsum(gains) / count
    mean_square = (math.fsum(gain**2 for gain in gains) + 1) / count
    margin = _Z * math.sqrt((mean_square - centre**2) / count)
    return max(-1, centre - margin), min(1, centre + margin)


def averages(scores: Sequence[SuiteScore]) -> list[SuiteScore]:
    """The paper's code, math and overall averages, each only if all of its suites were scored."""
    by_name = {score.suite: score for score in scores}
    found = []
    groups = ("code", "math")
    for group in groups:
        names = [suite.name for suite in SUITES.values() if suite.average == group]
        if all(name in by_name for name in names):
            found.append(_average(group, [by_name[name] for name in names]))
    if len(found) == len(groups):
        found.append(_average("overall", found))
    return found


def _average(group: str, parts: Sequence[SuiteScore]) -> SuiteScore:
    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return round(fmean(known), 2) if known else None

    return SuiteScore(
        suite=f"{group} average",
        n=sum(part.n for part in parts),
        pass_at={1: round(fmean(part.pass_at[1] for part in parts), 2)},
        baseline=mean([part.baseline for part in parts]),
        gain=mean([part.gain for part in parts]),
    )


def _percent(share: float) -> float:
    return round(100 * share, 2)


def _percents(interval: Interval) -> Interval:
    return _percent(interval[0]), _percent(interval[1])
