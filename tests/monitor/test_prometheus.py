"""The files that `azr monitoring` writes, under a real Prometheus."""

import json
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboard import TARGET, render
from tests.runs import free_port, running, sets, wait_for

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")
fetch = build_opener(ProxyHandler({})).open


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def test_the_shipped_dashboard_is_the_generated_one_and_holds_to_grafanas_schema():
    text = TARGET.read_text()
    assert text == render()
    register_default_plugins()
    # The models drop any field that the schema lacks.
    reread = JSONEncoder(sort_keys=True).encode(Dashboard.from_json(json.loads(text)))
    assert json.loads(reread.replace('"custom": {}, ', "")) == json.loads(text)


@needs_prometheus
def test_promtool_accepts_the_config_and_passes_the_alert_tests(azr, tmp_path):
    assert azr("monitoring", "stack").returncode == 0
    shutil.copy(Path(__file__).with_name("alerts_test.yml"), tmp_path / "stack")
    promtool("check", "config", "prometheus.yml", cwd=tmp_path / "stack")
    promtool("test", "rules", "alerts_test.yml", cwd=tmp_path / "stack")
    assert "overwrites nothing" in azr("monitoring", "stack").stderr


@needs_prometheus
@pytest.mark.sglang
def test_every_dashboard_query_returns_data_from_a_real_run(azr, lottery, sglang_python, tmp_path):
    port, address = free_port(), f"127.0.0.1:{free_port()}"
    azr("monitoring", "stack", "--port", port)
    config = tmp_path / "stack/prometheus.yml"
    config.write_text(config.read_text().replace("10s", "1s"))
    (tmp_path / "problems.jsonl").write_text('{"id": "a", "code": "f = abs", "input": "1", "output": "1"}')
    settings = (
        f"sampler.backend=sglang sampler.python={sglang_python} metrics.port={port} checkpoint.every=999"
    )
    settings += f" evaluation.suites=['cruxeval-o={tmp_path}/problems.jsonl'] evaluation.max_tokens=2"
    settings += " rewards.custom=tests.runs:measured"
    panels = json.loads((tmp_path / "stack/grafana/dashboards/azr.json").read_text())["panels"]
    queries = {t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p.get("targets", ())}

    def result(query):
        with fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as reply:
            return [row for row in json.load(reply)["data"]["result"] if row["value"][1] != "NaN"]

    def scraped():
        # SGLang's scheduler sets its gauges only now and then.
        signs = ("rate(sglang:generation_tokens_total[1m])", "sglang:token_usage", "azr_steps_finished > 3")
        try:
            return all(map(result, signs))
        except URLError:
            return False

    command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            with running(lottery, tmp_path / "mine", *sets(settings)) as engine:
                wait_for(scraped)
                empty = {query for query in queries if not result(query.replace("$run", "mine"))}
                assert not any(result(query.replace("$run", "another")) for query in queries)
                assert empty == {query for query in queries if "azr_gpu_" in query or "azr_mfu" in query}
                promtool("check", "metrics", input=fetch(f"http://127.0.0.1:{port}/metrics").read())
                engine.kill()
        finally:
            prometheus.kill()


def test_a_taken_port_is_named(azr, lottery):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = azr("train", lottery, f"--set=metrics.port={port}")
    assert f"127.0.0.1:{port}: Address already in use. Set metrics.port" in result.stderr
