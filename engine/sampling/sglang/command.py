"""Starts one SGLang server, with the flags and the environment that a run needs."""

import os
import secrets
import socket
from contextlib import suppress
from itertools import chain
from pathlib import Path

import trio

from engine.config import Config
from engine.errors import AzrError
from engine.messages import SamplerBudget
from engine.model.shape import Shape
from engine.model.survey import read_shape
from engine.node.children import Children
from engine.node.placement import Devices
from engine.node.sampler_memory import STATE_SLOTS, adapter_slots
from engine.sampling.backend import sglang_python

# The key stays off the command line, where every user of the node could read it.
_LAUNCH = (
    "import os, runpy, sys; key = os.environ.pop('AZR_SERVER_KEY'); "
    "sys.argv += ['--api-key', key, '--admin-api-key', key]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
_ATTENTION_LAYERS = "q_proj k_proj v_proj o_proj"
_MLP_LAYERS = "gate_proj up_proj down_proj"
# A server binds its port long after it is chosen. These lie under SGLang's own, and under those that the
# kernel hands out meanwhile to collectives and connections.
_PORTS = range(10000, 22000)
_ports_given: set[int] = set()
_MONTH_SECONDS = 30 * 24 * 3600


async def start_server(
    children: Children,
    name: str,
    config: Config,
    model: Path,
    devices: Devices,
    budget: SamplerBudget,
    *,
    key: str,
    scratch: Path,
) -> tuple[str, int]:
    """Starts a server on loopback. Returns the URL at which it answers once it has loaded, and its id."""
    shape = await trio.to_thread.run_sync(read_shape, model)
    port = _free_port()
    python = sglang_python(config)
    env = devices.env() | {
        "AZR_SERVER_KEY": key,
        # The default rendezvous is a TCP store that listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch / name}-{port}",
        # SGLang builds kernels with programs from its own environment, such as ninja.
        "PATH": os.pathsep.join([str(python.absolute().parent), *os.get_exec_path()]),
    }
    if not devices.gpus:
        env["SGLANG_USE_CPU_ENGINE"] = "1"
    if config.takes_turns:  # The ranks' shares of its GPUs may differ while they load.
        env["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    command = [str(python), "-P", "-c", _LAUNCH, "sglang.launch_server", "--model-path", str(model)]
    command += [*server_flags(config, shape, devices, budget, port), *config.sampler.flags]
    return f"http://127.0.0.1:{port}", await children.start(name, command, env)


def _free_port() -> int:
    """A port that nothing listens on, and that no other server of this process was given."""
    start = secrets.randbelow(len(_PORTS))  # so that two runs on a node seldom want the same
    for port in chain(_PORTS[start:], _PORTS[:start]):
        if port not in _ports_given:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _ports_given.add(port)
                return port
    raise AzrError(f"No port from {_PORTS.start} to {_PORTS.stop - 1} is free for an SGLang server.")


def server_flags(
    config: Config, shape: Shape, devices: Devices, budget: SamplerBudget, port: int
) -> list[str]:
    flags = [
        f"--host 127.0.0.1 --port {port}",
        f"--dtype {config.dtype}",
        f"--tp-size {len(devices.gpus) or 1}",
        "--grammar-backend none --log-level warning --enable-metrics",
        "--enable-priority-scheduling --disable-priority-preemption",
        f"--max-total-tokens {budget.cache_tokens} --max-running-requests {budget.max_running}",
        f"--chunked-prefill-size {budget.prefill_tokens}",
    ]
    if config.takes_turns:  # Its watchdog would take a long pause for a hang. The fleet has its own.
        flags.append(f"--watchdog-timeout {_MONTH_SECONDS}")
    if shape.state_values:  # Or else it takes a share of all that is free.
        flags.append(f"--max-mamba-cache-size {STATE_SLOTS * budget.max_running}")
    if config.learner.lora_rank:
        layers = _ATTENTION_LAYERS if shape.has_experts else f"{_ATTENTION_LAYERS} {_MLP_LAYERS}"
        flags += [
            f"--enable-lora --lora-strict-loading --max-lora-rank {config.learner.lora_rank}",
            f"--lora-target-modules {layers} --max-loras-per-batch {adapter_slots(config)}",
        ]
    if devices.gpus:
        flags += [
            f"--cuda-graph-max-bs-decode {budget.max_running}",
            # It is a share of what is free at the start, which varies. This high, the cache's size decides.
            "--mem-fraction-static 0.98",
        ]
        if config.dtype == "float32":
            flags.append("--attention-backend triton")  # The default ones take only 16-bit types.
    else:
        flags += [
            "--device cpu --sleep-on-idle",
            "--attention-backend torch_native --sampling-backend pytorch --lora-backend torch_native",
        ]
    return " ".join(flags).split()
