from types import SimpleNamespace

import pynvml
import pytest

from engine.node import driver


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Gives this machine GPUs, as NVML would report them, and a torch and compilers that suit them."""

    def install(
        count, name="NVIDIA H100 80GB HBM3", gb=80, free=None, capability=(9, 0), version="580.65.06"
    ):
        def by_index(index):
            if index >= count:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
            return index

        calls = {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: version,
            "nvmlSystemGetCudaDriverVersion_v2": lambda: 13000 if version >= "580" else 12040,
            "nvmlDeviceGetCount": lambda: count,
            "nvmlDeviceGetHandleByIndex": by_index,
            "nvmlDeviceGetHandleByUUID": lambda uuid: by_index(int(uuid.removeprefix("GPU-"))),
            "nvmlDeviceGetIndex": lambda index: index,
            "nvmlDeviceGetName": lambda _: name,
            "nvmlDeviceGetCudaComputeCapability": lambda _: capability,
            "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(
                total=gb * 1e9, free=(free or {}).get(index, gb) * 1e9
            ),
        }
        for call, function in calls.items():
            monkeypatch.setattr(pynvml, call, function)

    for compiler in ("nvcc", "c++"):
        (tmp_path / "cuda/bin").mkdir(parents=True, exist_ok=True)
        (tmp_path / "cuda/bin" / compiler).touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("CXX", str(tmp_path / "cuda/bin/c++"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "torch_cuda", lambda: "13.0")
    monkeypatch.setattr("engine.support.hub.download", lambda *_: pytest.fail("something was downloaded"))
    return install
