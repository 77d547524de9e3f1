"""What `sampler.backend = "auto"` chooses, and what the choice needs of this machine."""

import importlib.util
import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from engine.config import Config
from engine.config_file import check_patience
from engine.errors import AzrError


def has_sglang(config: Config) -> bool:
    return bool(config.sampler.python or importlib.util.find_spec("sglang"))


def settle_backend(config: Config, *, on_gpus: bool, installed: bool) -> Config:
    """The config, with `auto` replaced by its choice. `installed` says whether SGLang is."""
    settings = config.sampler
    if settings.backend != "auto":
        return config
    if settings.urls or (on_gpus and installed):
        check_patience(config)
        return replace(config, sampler=replace(settings, backend="sglang"))
    if settings.sglang_keys:
        cause = "it is not installed" if on_gpus else "there is no GPU"
        raise AzrError(
            f"sampler.{settings.sglang_keys[0]} is for SGLang, which is not used because {cause}. "
            'Set sampler.backend = "sglang", or remove it.'
        )
    return replace(config, sampler=replace(settings, backend="builtin"))


def check_sglang(config: Config, *, on_gpus: bool) -> str | None:
    """Raises unless azr could start the servers that the config asks for. Names any compilers they need."""
    if config.sampler.backend != "sglang" or config.sampler.urls:
        return None
    compilers = _check_compilers() if on_gpus else None
    if not has_sglang(config):
        raise AzrError(
            "SGLang is not installed. Install azr[sglang], set sampler.python to a Python that has it, or "
            'set sampler.backend = "builtin".'
        )
    return compilers


def _check_compilers() -> str:
    """Looks for them where SGLang does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        nvcc = shutil.which(Path(home) / "bin/nvcc")
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        raise AzrError(
            "SGLang compiles kernels as it starts, and nvcc was not found. Install the CUDA toolkit and set "
            'CUDA_HOME to its folder (pip\'s nvcc will not do), or set sampler.backend = "builtin".'
        )
    wanted = os.environ.get("CXX", "c++")
    host_compiler = shutil.which(wanted)
    if not host_compiler:
        raise AzrError(
            f"SGLang compiles kernels as it starts, and the compiler {wanted} was not found. Install g++, "
            'or set sampler.backend = "builtin".'
        )
    return f"{nvcc} and {host_compiler}"
