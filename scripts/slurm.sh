#!/usr/bin/env bash
# The 14B run on three nodes: the learner on two, and SGLang on the third. Submit it with sbatch from a clone
# in which `make install-gpu` has run, on a file system that all nodes share. Submitting it again resumes.
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@600
set -euo pipefail
source .venv-gpu/bin/activate
mapfile -t nodes < <(scontrol show hostnames)
model=$(python -c 'from engine.model.folder import fetch; print(fetch("Qwen/Qwen2.5-Coder-14B"))')

# These servers listen on the cluster's network, so they get a key, which stays off every command line.
export AZR_SGLANG_API_KEY=$(python -c 'import secrets; print(secrets.token_hex())')
launch='import os, runpy, sys; key = os.environ["AZR_SGLANG_API_KEY"]
sys.argv += ["--api-key", key, "--admin-api-key", key]
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)'
urls=
for server in 0 1 2 3; do
  port=$((30000 + server))
  srun --nodes=1 --nodelist="${nodes[2]}" --overlap \
    env PATH="$PWD/.venv-gpu/sglang/bin:$PATH" python -c "$launch" --model-path "$model" --host "${nodes[2]}" --port "$port" \
    --tp-size 2 --base-gpu-id $((2 * server)) \
    --enable-priority-scheduling --enable-metrics --log-level warning &
  urls+="'http://${nodes[2]}:$port',"
done

# This script runs on the first node, which is where rank 0 must be.
torchrun='trap "" TERM; exec torchrun --nnodes=2 --nproc-per-node=8 --node-rank=$SLURM_NODEID --master-addr=$0 "$@"'
launcher="'srun','--nodes=2','--ntasks-per-node=1','--nodelist=${nodes[0]},${nodes[1]}','--kill-on-bad-exit'"
exec azr train paper-14b --set "model=$model" \
  --set learner.ranks=16 --set "learner.launcher=[$launcher,'sh','-c','$torchrun','${nodes[0]}']" \
  --set "sampler.urls=[$urls]" --set sampler.sync=broadcast \
  --set sampler.patience_seconds=600 --set stall_seconds=3600
