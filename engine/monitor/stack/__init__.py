"""Prometheus's and Grafana's files, which lie beside this one. scripts/dashboard.py makes the dashboard."""

from pathlib import Path

from engine.config import MetricsSettings
from engine.errors import AzrError


def write_stack(folder: Path, port: int) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise AzrError(f"{folder} is not empty, and azr overwrites nothing. Choose another folder.")
    source = Path(__file__).parent
    for file in (*source.rglob("*.yml"), *source.rglob("*.json")):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        text = file.read_text(encoding="utf-8").replace(
            f"127.0.0.1:{MetricsSettings().port}", f"127.0.0.1:{port}"
        )
        target.write_text(text, encoding="utf-8")
