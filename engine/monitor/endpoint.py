"""Serves /metrics, and at /targets the run's SGLang servers for Prometheus to discover."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from engine.config import MetricsSettings
from engine.errors import AzrError
from engine.monitor.metrics import Metrics


class _QuietServer(ThreadingHTTPServer):
    def handle_error(self, *_: object) -> None:
        """Ignores the error: a scraper that hangs up is no business of the run's terminal."""


def _targets(metrics: Metrics) -> list[dict[str, object]]:
    """The run's SGLang servers, as Prometheus's HTTP discovery takes them."""
    targets: list[dict[str, object]] = []
    for name, url in dict(metrics.activity.servers).items():
        parts = urlsplit(url)
        labels = {"run": metrics.run, "server": name, "__scheme__": parts.scheme}
        targets.append({"targets": [parts.netloc], "labels": labels})
    return targets


@contextmanager
def serve_metrics(settings: MetricsSettings, metrics: Metrics) -> Iterator[str]:
    """Serves the metrics from a thread, and yields their URL."""

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = 30

        def do_GET(self) -> None:
            if urlsplit(self.path).path != "/targets":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(_targets(metrics)).encode())

    Handler.registry.register(metrics)
    try:
        server = _QuietServer((settings.host, settings.port), Handler)
    except OSError as error:
        raise AzrError(
            f"Cannot serve metrics on {settings.host}:{settings.port}: {error.strerror}. "
            "Set metrics.port to another, or to 0 for any that is free."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{settings.host}:{server.server_port}/metrics"
        finally:
            server.shutdown()
