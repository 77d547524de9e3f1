"""A suite's score, as users get it."""

from typing import Any, Self

from msgspec import Struct

Interval = tuple[float, float]


class SuiteScore(Struct, kw_only=True):
    """A score in percent, with 95% intervals. An average of suites has no intervals, and only pass@1."""

    suite: str
    n: int  # problems
    samples: int | None = None  # answers to each
    pass_at: dict[int, float]  # by k
    intervals: dict[int, Interval] = {}  # by k
    format_loss: float | None = None  # responses that held no answer
    baseline: float | None = None  # the baseline's pass@1
    gain: float | None = None
    gain_interval: Interval | None = None

    def as_json(self) -> dict[str, Any]:
        """The flat form, which `azr eval --json` prints and a run stores."""
        flat: dict[str, Any] = {"suite": self.suite, "n": self.n, "samples": self.samples}
        for k, percent in self.pass_at.items():
            flat[f"pass@{k}"] = percent
            flat[f"pass@{k}_interval"] = self.intervals.get(k)
        for name in ("format_loss", "baseline", "gain", "gain_interval"):
            flat[name] = getattr(self, name)
        return {name: value for name, value in flat.items() if value is not None}

    @classmethod
    def from_json(cls, flat: dict[str, Any]) -> Self:
        """Reads the flat form of a suite's score."""
        ks = [int(name.removeprefix("pass@")) for name in flat if name.removeprefix("pass@").isdecimal()]
        return cls(
            suite=flat["suite"],
            n=flat["n"],
            samples=flat["samples"],
            pass_at={k: flat[f"pass@{k}"] for k in ks},
            intervals={k: tuple(flat[f"pass@{k}_interval"]) for k in ks},
            format_loss=flat["format_loss"],
            baseline=flat.get("baseline"),
            gain=flat.get("gain"),
            gain_interval=tuple(flat["gain_interval"]) if "gain_interval" in flat else None,
        )
