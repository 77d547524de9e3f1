#!/usr/bin/env bash
# Builds a virtual environment in which the real SGLang server runs without a GPU.
# Usage: install-sglang-cpu.sh VENV_DIR   (Linux x86_64, Python 3.11, about 6 GB)
set -euo pipefail
venv=${1:?usage: install-sglang-cpu.sh VENV_DIR}
"${PYTHON:-python3}" -m venv "$venv"

# The torch release that SGLang pins, with its torchvision: SGLang imports
# torchvision and triton even for text-only models on a CPU.
"$venv/bin/pip" install --quiet --no-compile torch==2.14.1 torchvision==0.29.1

# SGLang without its declared dependencies (many are GPU-only), plus a pinned
# set that is enough to serve dense text models.
"$venv/bin/pip" install --quiet --no-compile --no-deps sglang==0.5.23 \
  aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 annotated-doc==0.0.7 \
  annotated-types==0.9.0 anyio==4.17.0 apache-tvm-ffi==0.1.11 asttokens==3.0.2 attrs==26.2.0 \
  certifi==2026.10.19.post1 cffi==2.1.1 charset-normalizer==3.5.3 click==8.5.1 \
  compressed-tensors==0.18.0 dill==0.4.1 distro==1.9.0 einops==0.8.2 executing==2.3.0 \
  fastapi==0.170.9 filelock==4.7.0 frozenlist==1.8.0 fsspec==2026.9.0 gguf==0.19.0 \
  h11==0.16.0 hf-xet==1.8.2 httpcore==1.0.9 httpx==0.29.0 huggingface_hub==1.33.0 idna==3.22 \
  ipython==9.19.1 ipython_pygments_lexers==1.2.0 jedi==0.20.2 Jinja2==3.1.6 jiter==0.21.0 \
  jsonschema==4.26.0 jsonschema-specifications==2025.9.1 loguru==0.8.0 markdown-it-py==4.4.0 \
  MarkupSafe==3.0.4 matplotlib-inline==0.2.2 mdurl==0.1.2 mpmath==1.3.0 msgspec==0.23.0 \
  multidict==7.3.0 networkx==3.6.1 numpy==2.4.6 openai==2.8.0 openai-harmony==0.0.4 \
  opentelemetry-api==1.46.2 orjson==3.13.0 packaging==26.4 parso==0.8.8 \
  partial-json-parser==0.2.1.1.post7 pexpect==4.9.0 pillow==13.0.0 prometheus_client==0.27.0 \
  prompt_toolkit==3.0.53 propcache==0.5.4 psutil==7.2.2 ptyprocess==0.7.0 pure_eval==0.2.4 \
  pybase64==1.6.0 pycparser==3.12 pydantic==2.14.4 pydantic_core==2.50.5 Pygments==2.21.1 \
  python-multipart==0.0.37 PyYAML==6.0.5 pyzmq==27.3.0 referencing==0.37.0 regex==2026.12.32 \
  requests==2.34.2 rich==15.0.0 rpds-py==2026.9.1 safetensors==0.8.0 scipy==1.17.1 \
  sentencepiece==0.2.1 setproctitle==1.3.8 shellingham==1.5.4 sniffio==1.3.1 \
  soundfile==0.13.1 stack-data==0.6.3 starlette==1.11.2 sympy==1.14.0 tiktoken==0.14.0 \
  tokenizers==0.23.2 tqdm==4.70.2 traitlets==5.16.1 transformers==5.19.0 typer==0.35.0 \
  typing-inspection==0.4.5 typing_extensions==4.16.0 urllib3==2.8.1 uvicorn==0.58.0 \
  uvloop==0.24.0 wcwidth==0.9.7 xgrammar==0.2.7 xxhash==4.1.0 yarl==1.25.1 zstandard==0.26.0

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
