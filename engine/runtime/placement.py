"""Shares the node's GPUs, or else its cores, between the samplers and the learner."""

import os
from dataclasses import dataclass

import pynvml

from engine.config import Config
from engine.errors import AzrError

# Keeps freed tensors' memory, which glibc would hand back and then fault in again page by page.
_MALLOC = "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824:glibc.malloc.hugetlb=1"


@dataclass
class Seat:
    """Where one process runs. `gpu` is empty on the CPU."""

    gpu: str
    threads: int
    shared: bool = False  # whether a sampler's GPU also holds a learner rank

    def env(self) -> dict[str, str]:
        return {
            "CUDA_VISIBLE_DEVICES": self.gpu,
            "OMP_NUM_THREADS": str(self.threads),
            "MKL_NUM_THREADS": str(self.threads),
            "TOKENIZERS_PARALLELISM": "false",
            # Collectives would otherwise listen on the node's public interface.
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "GLIBC_TUNABLES": _MALLOC,
            # oneDNN keeps a kernel for each shape, and packed shapes rarely come twice.
            "LRU_CACHE_CAPACITY": "128",
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
        }


def visible_gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    present = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
    named = os.environ.get("CUDA_VISIBLE_DEVICES", present).split(",")
    return [gpu.strip() for gpu in named if gpu.strip() not in ("", "-1")]


def place(config: Config, gpus: list[str], cores: int) -> tuple[list[Seat], list[Seat]]:
    """Seats for the samplers and for the learner's ranks. The ranks take the last GPUs."""
    ranks = config.learner.ranks
    sampler_threads = config.sampler.threads or max(1, cores // 2)
    learner_threads = config.learner.threads or max(1, cores // 2 // ranks)
    if not gpus or config.device == "cpu":
        return [Seat("", sampler_threads)], [Seat("", learner_threads)] * ranks
    if ranks > len(gpus):
        raise AzrError(f"learner.ranks is {ranks}, but only {len(gpus)} GPUs are visible. Lower it.")
    spare = gpus[:-ranks]
    samplers = [Seat(gpu, max(1, sampler_threads // len(spare))) for gpu in spare]
    learners = [Seat(gpu, learner_threads) for gpu in gpus[-ranks:]]
    return samplers or [Seat(gpus[0], sampler_threads, shared=True)], learners
