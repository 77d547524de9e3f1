"""Prometheus's and Grafana's files, which lie beside this one. scripts/dashboard.py makes the dashboard."""

from pathlib import Path

from engine.config import MetricsSettings
from engine.support.files import require_empty


def write_stack(folder: Path, port: int) -> None:
    """Copies the files into `folder`, set to scrape `port`."""
    require_empty(folder)
    source = Path(__file__).parent
    for file in (*source.rglob("*.yml"), *source.rglob("*.json")):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        text = file.read_text(encoding="utf-8").replace(
            f"127.0.0.1:{MetricsSettings().port}", f"127.0.0.1:{port}"
        )
        target.write_text(text, encoding="utf-8")
