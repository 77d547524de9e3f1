#!/usr/bin/env bash
# Builds a virtual environment in which the real SGLang server runs without a GPU.
# Usage: install-sglang-cpu.sh VENV_DIR   (Linux x86_64, uv, about 6 GB)
set -euo pipefail
venv=${1:?usage: install-sglang-cpu.sh VENV_DIR}
uv=${UV:-uv}

# SGLang has no build for a later Python. uv downloads one of these if the machine has none.
"$uv" venv --quiet --clear --no-project --python '>=3.11,<3.14' "$venv"
"$uv" pip install --quiet --python "$venv" --no-deps --requirement "$(dirname "$0")/sglang-cpu.txt"

# In CPU mode SGLang imports a few *_cpu names from sgl_kernel while it loads.
# Dense models on the torch_native backend never call them, so a placeholder is
# enough; a call raises. No file of SGLang is changed.
site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cat > "$site/sgl_kernel.py" <<'PY'
"""Placeholder for SGLang's compiled CPU kernels: importable, not callable."""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def unavailable(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built in this environment")

    return unavailable
PY

# SGLang's LoRA code pins host memory, which fails where there is no GPU driver. In this
# environment pinning does nothing. The patch waits for that code, so that Python starts quickly.
echo 'import unpinned_torch' > "$site/unpinned_torch.pth"
cat > "$site/unpinned_torch.py" <<'PY'
"""Makes torch ignore requests for pinned memory, once SGLang's LoRA code is imported."""

import functools
import sys


def _without_pinning(constructor):
    @functools.wraps(constructor)
    def construct(*args, pin_memory=False, **kwargs):
        return constructor(*args, **kwargs)

    return construct


class _OnImport:
    def find_spec(self, name, path=None, target=None):
        if name == "sglang.srt.lora.lora_manager":
            import torch

            torch.Tensor.pin_memory = lambda tensor, device=None: tensor
            for constructor in ("tensor", "zeros", "ones", "empty", "arange"):
                setattr(torch, constructor, _without_pinning(getattr(torch, constructor)))


sys.meta_path.insert(0, _OnImport())
PY

# Compile only the modules that a server imports. Where Python is told to write no bytecode,
# as in many containers, each of a server's processes would compile them again.
env -u PYTHONDONTWRITEBYTECODE SGLANG_USE_CPU_ENGINE=1 "$venv/bin/python" -W ignore - <<'PY'
import logging

logging.disable()
import sglang.srt.entrypoints.http_server
import sglang.srt.managers.tp_worker
import sglang.srt.models.registry
PY
