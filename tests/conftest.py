import os
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Tests start other processes on the same cores, where spinning thread pools would starve them.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    from tests.tiny import make_model

    return cache(lambda architecture: make_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def tiny(tiny_models):
    return tiny_models("qwen2")


@pytest.fixture
def one_rank():
    """This process as a learner's only rank."""
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def inject(tmp_path, monkeypatch):
    """Has each child that runs a module execute some lines first, by default with torch imported."""

    def into(module, *lines, torch=True):
        body = "".join(f"    {line}\n" for line in ("import torch" if torch else "pass", *lines))
        (tmp_path / "sitecustomize.py").write_text(f"import sys\nif {module!r} in sys.orig_argv:\n{body}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return into


@pytest.fixture
def sampler_options(request):
    """Gives the options that choose a sampler, by its name."""

    def options(backend):
        if backend == "builtin":
            return []
        return [
            "--set=sampler.backend=sglang",
            f"--set=sampler.python={request.getfixturevalue('sglang_python')}",
        ]

    return options


@pytest.fixture(scope="session")
def lottery(tiny, tmp_path_factory):
    """The config of a short run whose proposals are mostly valid."""
    from tests.runs import CONFIG

    path = tmp_path_factory.mktemp("lottery") / "lottery.toml"
    path.write_text(CONFIG.format(model=tiny))
    return path


@pytest.fixture(scope="session")
def sglang_python():
    return os.path.abspath(os.environ["SGLANG_PYTHON"])  # noqa: PTH100 (resolving would leave the environment)


@pytest.fixture
def azr(tmp_path):
    """Runs the command as a user would."""

    def run(*arguments):
        command = [sys.executable, "-m", "engine", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)

    return run
