"""Whether the installed torch can use the node's GPUs, found without importing it."""

import importlib.util
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pynvml

from engine.errors import AzrError
from engine.node.gpus import Gpu


class _Needs(NamedTuple):
    driver: int
    capability: tuple[int, int]


# What torch's builds need, by the major version of their CUDA.
_NEEDS = {12: _Needs(525, (5, 0)), 13: _Needs(580, (7, 5))}
_OTHER_BUILD = "install a build of torch for an older CUDA, as docs/scale.md shows"


def check_driver(gpus: Sequence[Gpu]) -> str:
    """Says what drives the GPUs. Raises if torch could not use them."""
    try:
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        raise AzrError(f"Cannot read the GPU driver's version: {error}.") from None
    cuda = torch_cuda()
    if cuda is None:
        raise AzrError(
            f"This build of torch has no CUDA. Install one that suits driver {driver} (CUDA {max(_NEEDS)} "
            f'needs {_NEEDS[max(_NEEDS)].driver} or later), or set device = "cpu".'
        )
    major = int(cuda.partition(".")[0])
    needs = _NEEDS[min(major, max(_NEEDS))]
    if int(driver.partition(".")[0]) < needs.driver and not _is_bridged_to(major):
        raise AzrError(
            f"torch is built for CUDA {cuda}, which needs driver {needs.driver} or later, and this node has "
            f"{driver}. Update the driver, or {_OTHER_BUILD}."
        )
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    if oldest.capability < needs.capability:
        raise AzrError(
            f"torch is built for CUDA {cuda}, which needs compute capability {_dotted(needs.capability)}, "
            f"and the {oldest.name} has {_dotted(oldest.capability)}. Use a newer GPU, or {_OTHER_BUILD}."
        )
    return f"{driver}, for torch on CUDA {cuda}"


def torch_cuda() -> str | None:
    """The version of CUDA that torch was built for, if any."""
    package = importlib.util.find_spec("torch")
    assert package and package.origin
    cuda: str | None = runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]
    return cuda


def _is_bridged_to(major: int) -> bool:
    """Whether NVIDIA's compatibility package lets an older driver run this version of CUDA."""
    try:
        return bool(pynvml.nvmlSystemGetCudaDriverVersion_v2() >= 1000 * major)
    except pynvml.NVMLError:
        return False


def _dotted(capability: tuple[int, int]) -> str:
    return ".".join(map(str, capability))
