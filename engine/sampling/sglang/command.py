"""Starts one SGLang server, with the flags and the environment that a run needs."""

import os
import socket
import sys
from pathlib import Path

from engine.config import Config
from engine.node.children import Children
from engine.node.placement import SAMPLER_SHARE, Devices

# The key stays off the command line, where every user of the node could read it.
_LAUNCH = (
    "import os, runpy, sys; sys.argv += ['--api-key', os.environ.pop('AZR_SERVER_KEY')]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)
_LORA_LAYERS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"


async def start_server(
    children: Children, name: str, config: Config, model: Path, devices: Devices, *, key: str, scratch: Path
) -> str:
    """Starts a server on loopback, and returns the URL at which it answers once it has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    python = _python(config)
    env = devices.env() | {
        "AZR_SERVER_KEY": key,
        # The default rendezvous is a TCP store that listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch / name}-{port}",
        # SGLang builds kernels with programs from its own environment, such as ninja.
        "PATH": os.pathsep.join([str(python.absolute().parent), *os.get_exec_path()]),
    }
    if not devices.gpus:
        env["SGLANG_USE_CPU_ENGINE"] = "1"
    command = [str(python), "-P", "-c", _LAUNCH, "sglang.launch_server", "--model-path", str(model)]
    await children.start(name, [*command, *_flags(config, devices, port), *config.sampler.flags], env)
    return f"http://127.0.0.1:{port}"


def _python(config: Config) -> Path:
    return Path(config.sampler.python or sys.executable).expanduser()


def _flags(config: Config, devices: Devices, port: int) -> list[str]:
    flags = [
        f"--host 127.0.0.1 --port {port}",
        f"--dtype {config.dtype}",
        f"--tp-size {len(devices.gpus) or 1}",
        "--grammar-backend none --log-level warning",
        "--enable-priority-scheduling --enable-metrics",
    ]
    if config.learner.lora_rank:
        flags += [
            f"--enable-lora --lora-strict-loading --max-lora-rank {config.learner.lora_rank}",
            f"--lora-target-modules {_LORA_LAYERS}",
            # One for each version that open steps may use, and one for the base, which health checks use.
            f"--max-loras-per-batch {config.max_lag + 2}",
        ]
    if not devices.gpus:
        flags += [
            "--device cpu --sleep-on-idle --disable-overlap-schedule",
            "--attention-backend torch_native --sampling-backend pytorch --lora-backend torch_native",
            f"--max-running-requests 64 --max-total-tokens {max(16384, 2 * config.selfplay.longest)}",
        ]
    elif config.dtype == "float32":
        flags.append("--attention-backend triton")  # The default ones take only 16-bit types.
    if devices.shared:
        flags.append(f"--mem-fraction-static {SAMPLER_SHARE}")
    return " ".join(flags).split()
