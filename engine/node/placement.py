"""Shares the node's GPUs, or else its cores, between the samplers and the learner."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine.config import Config
from engine.errors import AzrError

_MALLOC_TUNABLES = {
    # Keep freed tensors' memory, which glibc would hand back and then fault in again page by page.
    "mmap_threshold": 32 << 20,
    "trim_threshold": 4 << 30,
    "hugetlb": 1,
    # Cache no small blocks: one that lies between two freed tensors stops their space from being joined.
    "tcache_count": 0,
    "mxfast": 0,
}
# A CPU's passes also ask again and again for tensors past any threshold, such as the head's gradient.
_MALLOC_TUNABLES_ON_CPU = _MALLOC_TUNABLES | {"mmap_max": 0}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_LOCAL_RANKS = re.compile(r"--nproc[-_]per[-_]node[= ]+(\d+)")


@dataclass
class Devices:
    """The GPUs and threads of one process. `gpus` is empty on the CPU."""

    gpus: Sequence[str]
    threads: int

    def env(self, loopback: bool = True) -> dict[str, str]:
        """The process's environment. With `loopback`, collectives stay off the node's other interfaces."""
        tunables = _MALLOC_TUNABLES if self.gpus else _MALLOC_TUNABLES_ON_CPU
        return (_LOOPBACK if loopback else {}) | {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts
            "OMP_NUM_THREADS": str(self.threads),
            "MKL_NUM_THREADS": str(self.threads),
            "TOKENIZERS_PARALLELISM": "false",
            "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in tunables.items()),
            # oneDNN keeps a kernel for each shape, and packed shapes rarely come twice.
            "LRU_CACHE_CAPACITY": "128",
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
        }


def allocator_env() -> dict[str, str]:
    """Keeps tensors of ever-changing sizes from stranding a GPU's memory. SGLang's sizes are fixed."""
    return {_ALLOCATOR: os.environ.get(_ALLOCATOR, "expandable_segments:True")}


@dataclass
class Placement:
    """The devices of each sampler that azr starts, and those that this node's learner ranks share."""

    samplers: list[Devices]
    learner: Devices


def place(config: Config, ranks: int, gpus: Sequence[str], cores: int) -> Placement:
    """Gives each process its devices. Raises if the ranks and the samplers do not fit on them."""
    local = _local_ranks(config, ranks, len(gpus))
    learning, sampling = _share_gpus(config, local, gpus) if gpus else ([], [])
    count = _sampler_count(config, sampling) if gpus else config.sampler.servers or 1
    if config.sampler.urls:
        count = 0

    own_cores = cores if config.takes_turns or not ranks else cores // 2
    learner_threads = config.learner.threads or max(1, own_cores // max(1, local))
    sampler_threads = config.sampler.threads or max(1, own_cores // max(1, count))
    width = config.sampler.tensor_parallel or 1
    samplers = [
        Devices(sampling[index * width : (index + 1) * width], sampler_threads) for index in range(count)
    ]
    return Placement(samplers, Devices(learning, learner_threads))


def _local_ranks(config: Config, ranks: int, gpus: int) -> int:
    """How many of the ranks are on this node. A launcher that does not say fills the node first."""
    if not (ranks and config.learner.launcher):
        return ranks
    stated = _LOCAL_RANKS.search(" ".join(config.learner.launcher))
    return int(stated[1]) if stated else min(ranks, gpus or ranks)


def _share_gpus(config: Config, ranks: int, gpus: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The GPUs of this node's ranks, and those that samplers may have."""
    if ranks > len(gpus):
        raise AzrError(
            f"{ranks} learner ranks are to run on this node, but only {len(gpus)} GPUs are visible. "
            "Lower learner.ranks."
        )
    if config.takes_turns:
        if ranks < len(gpus):
            raise AzrError(
                f"In turns each of the {len(gpus)} visible GPUs holds a rank. Remove learner.ranks, or show "
                "fewer GPUs with CUDA_VISIBLE_DEVICES."
            )
        return gpus, gpus
    if config.learner.launcher:  # Its ranks see all of a node's GPUs, and count from the first.
        return gpus[:ranks], gpus[ranks:]
    spare = len(gpus) - ranks
    return gpus[spare:], gpus[:spare]


def _sampler_count(config: Config, gpus: Sequence[str]) -> int:
    """How many samplers go on these GPUs."""
    settings = config.sampler
    width = settings.tensor_parallel or 1
    count = settings.servers or max(1, len(gpus) // width)
    if settings.urls or count * width <= len(gpus):
        return count
    if gpus:
        raise AzrError(
            f"{count} SGLang servers of {width} GPUs each do not fit on the {len(gpus)} that are left for "
            "them. Lower sampler.servers, sampler.tensor_parallel or learner.ranks."
            + ("" if config.takes_turns else ' With placement = "turns", servers may have every GPU.')
        )
    if settings.sync == "broadcast":
        raise AzrError(
            "The learner leaves no GPU for a server, and NCCL cannot broadcast from a GPU to itself. "
            "Remove sampler.sync, so that the two take turns, or lower learner.ranks."
        )
    if config.learner.launcher:
        raise AzrError(
            "learner.launcher leaves no GPU for a sampler. Start fewer ranks, or set sampler.urls."
        )
    raise AzrError(
        'The learner leaves no GPU for a sampler. Set placement = "turns", or lower learner.ranks.'
    )
