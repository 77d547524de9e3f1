"""What `sampler.backend = "auto"` chooses, and what the choice needs of this machine."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from engine.config import Config
from engine.config_file import check_patience
from engine.errors import AzrError
from engine.model.shape import Shape
from engine.node.gpus import Gpu

NO_GPU = "there is no GPU"
NO_BFLOAT16 = "SGLang computes in float16 on a GPU that has no bfloat16, and the learner does not"
_WINDOW_IGNORED = ("mistral", "phi3")  # It runs them as Llama.


def settle_backend(config: Config, obstacle: str | None) -> Config:
    """The config, with `auto` replaced by its choice. `obstacle` is any reason not to start SGLang."""
    settings = config.sampler
    if settings.backend != "auto":
        return config
    if settings.urls or not obstacle:
        check_patience(config)
        return replace(config, sampler=replace(settings, backend="sglang"))
    if settings.sglang_keys:
        raise AzrError(
            f"sampler.{settings.sglang_keys[0]} is for SGLang, which is not used because {obstacle}. "
            'Set sampler.backend = "sglang", or remove it.'
        )
    return replace(config, sampler=replace(settings, backend="builtin"))


def suit_backend(config: Config, shape: Shape) -> Config:
    """The config with the built-in sampler if SGLang would get the model wrong. Raises if it insists."""
    obstacle = model_obstacle(config, shape)
    if not obstacle:
        return config
    if config.sampler.backend == "sglang" or config.sampler.urls:
        raise AzrError(f'Cannot use SGLang: {obstacle}. sampler.backend = "builtin" does without it.')
    return settle_backend(config, obstacle)


def model_obstacle(config: Config, shape: Shape) -> str | None:
    """Why SGLang cannot sample this model's policy, if there is a reason."""
    if shape.family in _WINDOW_IGNORED and shape.window and shape.window < shape.context:
        return f"it ignores the sliding window of a {shape.family} model"
    if shape.state_values and config.learner.lora_rank:
        return "it cannot load the adapters of layers with linear attention"
    return None


def settle_backend_here(config: Config, gpus: Sequence[Gpu]) -> Config:
    """The config with its sampler settled. Raises if it asks for servers that could not start here."""
    obstacle = sglang_obstacle(config, gpus)
    if obstacle and config.sampler.backend == "sglang" and not config.sampler.urls:
        raise AzrError(f'Cannot start SGLang: {obstacle}. sampler.backend = "builtin" does without it.')
    return settle_backend(config, obstacle if gpus else NO_GPU)


def sglang_obstacle(config: Config, gpus: Sequence[Gpu]) -> str | None:
    """Why azr could not start SGLang on these GPUs, or on the CPU, if there is a reason."""
    if not all(gpu.has_bfloat16 for gpu in gpus):
        return NO_BFLOAT16
    installed = config.sampler.python or sglang_python(config).exists()
    obstacles = [] if installed else ["it is not installed (run `make install-gpu`, or set sampler.python)"]
    nvcc, host_compiler = compilers(config)
    if gpus and not nvcc:
        obstacles.append("it compiles kernels, and nvcc was not found (install CUDA, and set CUDA_HOME)")
    if gpus and not host_compiler:
        obstacles.append("it compiles kernels, and c++ was not found (install g++, or set CXX)")
    return "; ".join(obstacles) or None


def sglang_python(config: Config) -> Path:
    """The Python that runs SGLang, which has no build for azr's own."""
    return Path(config.sampler.python or Path(sys.prefix, "sglang/bin/python")).expanduser()


def compilers(config: Config) -> tuple[str | None, str | None]:
    """The paths of nvcc and of the C++ compiler, where SGLang looks for them."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        nvcc = shutil.which(str(Path(home) / "bin/nvcc"))
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        from_pip = sglang_python(config).parent.parent.glob("lib/*/site-packages/nvidia/cu*/bin/nvcc")
        nvcc = nvcc or next(map(str, from_pip), None)
    return nvcc, shutil.which(os.environ.get("CXX", "c++"))
