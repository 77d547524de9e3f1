"""Shares the node's GPUs, or else its cores, between the samplers and the learner."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.config import Config
from engine.errors import AzrError

_MALLOC_TUNABLES = {
    # Keep freed tensors' memory, which glibc would hand back and then fault in again page by page.
    "mmap_threshold": 32 << 20,
    "trim_threshold": 1 << 30,
    "hugetlb": 1,
    # Cache no small blocks: one that lies between two freed tensors stops their space from being joined.
    "tcache_count": 0,
    "mxfast": 0,
}
SAMPLER_SHARE = 0.3  # of the memory of a GPU that also holds a learner rank
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass
class Devices:
    """The GPUs and threads of one process. `gpus` is empty on the CPU."""

    gpus: Sequence[str]
    threads: int
    shared: bool = False  # whether a sampler's GPU also holds a learner rank

    def env(self, loopback: bool = True) -> dict[str, str]:
        """The process's environment. With `loopback`, collectives stay off the node's other interfaces."""
        return (_LOOPBACK if loopback else {}) | {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
            "OMP_NUM_THREADS": str(self.threads),
            "MKL_NUM_THREADS": str(self.threads),
            "TOKENIZERS_PARALLELISM": "false",
            "GLIBC_TUNABLES": ":".join(
                f"glibc.malloc.{name}={value}" for name, value in _MALLOC_TUNABLES.items()
            ),
            # oneDNN keeps a kernel for each shape, and packed shapes rarely come twice.
            "LRU_CACHE_CAPACITY": "128",
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
        }


@dataclass
class Placement:
    """The devices of each sampler that azr starts, and those that this node's learner ranks share."""

    samplers: list[Devices]
    learner: Devices


def place(config: Config, ranks: int, gpus: Sequence[str], cores: int) -> Placement:
    """The learner's ranks take the last GPUs, and the samplers the rest. With none left, they share."""
    if gpus and ranks > len(gpus) and not config.learner.launcher:
        raise AzrError(f"learner.ranks is {ranks}, but only {len(gpus)} GPUs are visible. Lower it.")
    spare = gpus[: max(0, len(gpus) - ranks)]
    learner_threads = config.learner.threads or max(1, cores // 2 // max(1, ranks))
    learner = Devices(gpus[len(spare) :], learner_threads)

    server_gpus = config.sampler.tensor_parallel or 1
    count = _sampler_count(config, ranks, gpus=len(gpus), spare=len(spare))
    sampler_cores = cores // 2 if ranks else cores
    threads = config.sampler.threads or max(1, sampler_cores // max(1, count))
    shared = bool(gpus) and not spare
    pool = gpus if shared else spare
    samplers = [
        Devices(pool[index * server_gpus : (index + 1) * server_gpus], threads, shared)
        for index in range(count)
    ]
    return Placement(samplers, learner)


def _sampler_count(config: Config, ranks: int, gpus: int, spare: int) -> int:
    """How many samplers azr starts. Raises if they do not fit."""
    settings = config.sampler
    if settings.urls:
        return 0
    if settings.backend == "builtin":
        return 1
    if not gpus:
        return settings.servers or 1
    server_gpus = settings.tensor_parallel or 1
    # With no GPU to spare, one server may share the learner's.
    most = spare // server_gpus if spare else min(1, gpus // server_gpus)
    count = settings.servers or max(1, most)
    if count > most:
        raise AzrError(
            f"{count} SGLang servers of {server_gpus} GPUs each do not fit beside {ranks} learner ranks on "
            f"{gpus} GPUs. Lower sampler.servers, sampler.tensor_parallel or learner.ranks."
        )
    return count
