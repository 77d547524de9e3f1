"""`azr report`: one HTML page about one run or several."""

from pathlib import Path

from engine.monitor.report import render_report
from engine.store.run import RunLike, open_run


def report(run: RunLike, *others: RunLike, out: Path | str | None = None) -> Path:
    """Writes a page about `run`, with `others` laid over it, and returns its path.

    By default that is report.html in the first run's directory.
    """
    page = render_report([open_run(each) for each in (run, *others)])
    path = Path(out) if out else Path(run).expanduser() / "report.html"
    path.write_text(page, encoding="utf-8")
    return path
