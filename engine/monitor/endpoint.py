"""Serves /metrics, and at /targets the run's SGLang servers for Prometheus to discover."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector

from engine.config import MetricsSettings
from engine.errors import AzrError


@contextmanager
def serve_metrics(
    settings: MetricsSettings, collector: Collector, servers: Mapping[str, str]
) -> Iterator[str]:
    """Yields the URL. `servers` may change meanwhile."""

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = 30

        def do_GET(self) -> None:
            if urlsplit(self.path).path != "/targets":
                return super().do_GET()
            urls = {name: urlsplit(url) for name, url in dict(servers).items()}
            targets = [
                {"targets": [url.netloc], "labels": {"server": name, "__scheme__": url.scheme}}
                for name, url in urls.items()
            ]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(targets).encode())

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: object) -> None:
            """A scraper that hangs up is no business of the run's terminal."""

    Handler.registry.register(collector)
    try:
        server = Server((settings.host, settings.port), Handler)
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
