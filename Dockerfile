# docker build -t azr .
# docker run --gpus all --shm-size 128g --stop-timeout 300 --network host \
#     -v "$PWD/runs:/azr/runs" -v "$HOME/.cache/huggingface:/root/.cache/huggingface" \
#     -v "$HOME/.cache/sglang:/root/.cache/sglang" azr train paper
#
# Shared memory holds max_lag + 2 copies of the weights: 61 GB for 7B, and 118 GB for 14B. With less, they go
# through the run directory, and NCCL still needs 1 GB. The stop timeout leaves time for a last checkpoint.
# The image is a development one because SGLang compiles kernels as it starts. The last volume keeps them.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04
RUN apt-get update \
    && apt-get install -y --no-install-recommends libnuma1 libseccomp2 make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /azr
COPY . .
# Ubuntu's Python serves SGLang, and uv fetches the later one that azr needs.
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv && /opt/uv/bin/uv python install
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 make install-gpu PYTHON="$(/opt/uv/bin/uv python find)"
ENTRYPOINT ["/azr/.venv-gpu/bin/azr"]
