"""Whole runs against real SGLang servers."""

import os
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import trio

from azr import open_run
from engine.config_file import load
from engine.messages import Request
from engine.model.survey import read_shape
from engine.node.children import Children
from engine.node.placement import Devices
from engine.node.sampler_memory import cpu_budget
from engine.sampling.sglang.command import start_server
from engine.sampling.sglang.http import API_KEY, Client
from engine.sampling.sglang.server import SglangServer
from engine.support.concurrency import background
from tests.runs import alive, assert_whole, children, read_until, running, sets

pytestmark = pytest.mark.sglang
KEY = "a-key-that-must-not-be-stored"


@pytest.mark.soak
def test_two_servers_and_two_ranks_train_by_broadcast_through_a_kill_and_a_freeze(
    lottery, sglang_python, tmp_path
):
    settings = (
        f"sampler.backend=sglang sampler.python={sglang_python} sampler.servers=2 sampler.sync=broadcast"
    )
    settings += " sampler.patience_seconds=8 learner.ranks=2 checkpoint.every=1000"
    with running(lottery, tmp_path, *sets(settings), until="step 1") as engine:
        mapped = {area.path for process in filter(alive, engine.family) for area in process.memory_maps()}
        shared = {Path(path.removesuffix(" (deleted)")) for path in mapped if path.startswith("/dev/shm/")}
        listeners = [
            c for p in filter(alive, engine.family) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {connection.laddr.ip for connection in listeners} <= {"127.0.0.1", "::1"}
        killed, frozen = children(engine, "sglang.launch_server")
        killed.kill()
        assert "ended by a signal" in read_until(engine, "restarting")
        read_until(engine, "s  lag")
        # With the other frozen too, only a server that was started again can finish a step.
        os.killpg(frozen.pid, signal.SIGSTOP)
        line = read_until(engine, "restarting")
        assert "hung" in line or "has not answered" in line
        before = len(open_run(tmp_path).steps())
        read_until(engine, f"step {before + 3}")
        assert not alive(frozen)
        engine.family += psutil.Process(engine.pid).children(recursive=True)
        engine.terminate()
    assert "with a checkpoint" in engine.message
    assert any("sglang" in path.name for path in shared)
    assert not [path for path in shared if path.exists()]
    steps = open_run(tmp_path).steps()
    assert_whole(tmp_path, len(steps))
    assert max(step.mismatch["lottery/solve"] for step in steps) < 0.2


@pytest.mark.soak
def test_a_restarted_server_gets_the_current_adapter(lottery, sampler_options, tmp_path):
    options = [*sampler_options("sglang"), *sets("learner.lora_rank=4 learner.learning_rate=0.003")]
    with running(lottery, tmp_path, *options, until="step 3") as engine:
        [server] = children(engine, "sglang.launch_server")
        server.kill()
        read_until(engine, "restarting")
        read_until(engine, f"step {len(open_run(tmp_path).steps()) + 4}")
        engine.terminate()
    assert "with a checkpoint" in engine.message
    assert_whole(tmp_path, len(open_run(tmp_path).steps()))


@pytest.mark.soak
async def test_runs_attach_to_a_server_with_a_key_and_leave_it_serving(
    azr, lottery, tiny, sglang_python, tmp_path, monkeypatch
):
    config = load(
        str(lottery), ["precision=bfloat16", "sampler.backend=sglang", f"sampler.python={sglang_python}"]
    )
    (tmp_path / "problems.jsonl").write_text('{"id": "a", "code": "f = abs", "input": "1", "output": "1"}')
    async with background() as nursery:
        own = Children(nursery, tmp_path)
        budget = cpu_budget(config, read_shape(tiny))
        url, _ = await start_server(
            own, "own", config, tiny, Devices([], 1), budget, key=KEY, scratch=tmp_path
        )
        attach = sets(f"precision=bfloat16 sampler.backend=sglang sampler.urls=['{url}']")
        with closing(Client(url, KEY)) as client:
            while not await SglangServer(client).answers("model_info"):  # noqa: ASYNC110
                await trio.sleep(0.25)
            command = [
                "eval",
                tiny,
                "--suite=cruxeval-o=problems.jsonl",
                "--set=evaluation.max_tokens=4",
                *attach,
            ]
            assert "refused the key" in (await trio.to_thread.run_sync(azr, *command)).stderr
            monkeypatch.setenv(API_KEY, KEY)
            assert "pass@1" in (await trio.to_thread.run_sync(azr, *command)).stdout
            command = ["train", lottery, "--run-dir=wider", *attach, "--set=precision=float32"]
            assert "no server has another dtype" in (await trio.to_thread.run_sync(azr, *command)).stderr
            # The second run finds the first one's weights and version.
            await client.post("pause_generation", mode="in_place")  # as a run that was killed leaves it
            for sync, placement in (("broadcast", "split"), ("file", "turns")):
                settings = sets(f"sampler.sync={sync} placement={placement} learner.threads=1")
                command = ["train", lottery, "--run-dir", sync, *settings, *attach]
                result = await trio.to_thread.run_sync(azr, *command)
                assert (result.returncode, result.stderr) == (0, "")
                assert open_run(tmp_path / sync).steps()[0].mismatch["lottery/solve"] < 0.05
            [sample] = await SglangServer(client).sample(Request(prompt=[1], max_tokens=1))
    assert sample.versions == [4]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
