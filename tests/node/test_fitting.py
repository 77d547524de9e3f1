"""What a run makes of a node's GPUs, before it downloads anything. NVML is a stand-in."""

import json
import subprocess

import pynvml
import pytest
import torch

import azr
from engine.commands.evaluate import _place_samplers
from engine.config_file import load
from engine.errors import AzrError
from engine.model.shape import QWEN
from engine.node import driver
from engine.node.cards import card_name
from engine.node.gpus import visible_gpus
from engine.node.placement import place
from engine.runtime.fitting import fit_to_node
from engine.sampling.sglang.command import _free_port, server_flags

SGLANG = ["sampler.python=python3", "selfplay.batch_size=2"]
TORCHRUN = "learner.launcher=['torchrun','--nnodes=2','--nproc-per-node=3']"
URLS = "sampler.urls=['http://127.0.0.1:1']"


def fit(settings="", preset="paper"):
    return fit_to_node(load(preset, [*SGLANG, *settings.split()]))


def spelled(placement):
    return ["".join(devices.gpus) for devices in placement.samplers], "".join(placement.learner.gpus)


@pytest.mark.parametrize(
    ("gpus", "settings", "placement", "samplers", "learners"),
    [
        (1, "", "turns", ["0"], "0"),
        (1, "learner.ranks=1 sampler.servers=1", "turns", ["0"], "0"),
        (4, "learner.ranks=4 sampler.tensor_parallel=2", "turns", ["01", "23"], "0123"),
        (2, "placement=turns sampler.backend=builtin", "turns", ["0", "1"], "01"),
        (8, "learner.ranks=3 sampler.tensor_parallel=1", "split", list("01234"), "567"),
        (8, "learner.ranks=4 sampler.tensor_parallel=2", "split", ["01", "23"], "4567"),
        (2, "sampler.servers=1", "split", ["0"], "1"),
        (2, "sampler.sync=broadcast", "split", ["0"], "1"),
        (4, URLS, "split", [], "0123"),
        # A launcher's ranks count from the first GPU, and those on other nodes take none here.
        (4, f"learner.ranks=6 {TORCHRUN}", "split", ["3"], "012"),
    ],
)
def test_each_process_gets_its_gpus(node, gpus, settings, placement, samplers, learners):
    node(gpus)
    config, fitted = fit(f"learner.lora_rank={0 if 'broadcast' in settings else 16} {settings}", "paper-3b")
    assert (config.placement, *spelled(fitted.placement)) == (placement, samplers, learners)


@pytest.mark.parametrize(("placement", "threads"), [("split", (8, 4)), ("turns", (16, 8))])
def test_on_a_cpu_a_split_halves_the_cores_and_turns_use_them_all(placement, threads):
    placed = place(load("quickstart", {"placement": placement}), ranks=2, gpus=[], cores=16)
    assert (placed.samplers[0].threads, placed.learner.threads) == threads


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        (1, "placement=split", 'Set placement = "turns"'),
        (1, "sampler.sync=broadcast", "cannot broadcast from a GPU to itself"),
        (4, "placement=turns sampler.sync=broadcast", "cannot broadcast from a GPU to itself"),
        (4, "placement=turns learner.ranks=2", "each of the 4 visible GPUs holds a rank"),
        (4, "learner.ranks=5", "only 4 GPUs are visible"),
        (4, "learner.ranks=3 sampler.tensor_parallel=2", "Lower sampler.servers, sampler.tensor_parallel"),
        (8, "sampler.tensor_parallel=8", "does not divide this model's 28 heads"),
        (3, f"learner.ranks=6 {TORCHRUN}", "leaves no GPU for a sampler"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(node, gpus, settings, message):
    node(gpus)
    with pytest.raises(AzrError, match=message):
        fit(settings)


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ({"version": "550.54.15"}, "needs driver 580 or later, and this node has 550.54.15"),
        (
            {"name": "Tesla V100", "capability": (7, 0)},
            r"compute capability 7\.5, and the Tesla V100 has 7\.0",
        ),
        ({"gb": 24}, r"needs [\d.]+ GB on each of 2 GPUs, and has 24"),
        ({"gb": 141, "free": {1: 60}}, "Other programs hold 81 GB of GPU 1"),
    ],
)
def test_doctor_refuses_an_unfit_gpu_before_any_download(node, tmp_path, gpu, message):
    node(2, **gpu)
    with pytest.raises(AzrError, match=message):
        azr.doctor("paper", tmp_path / "run", SGLANG)


@pytest.mark.parametrize("missing", ["nvcc", "c++"])
def test_doctor_refuses_sglang_without_its_compilers_before_any_download(node, tmp_path, missing):
    node(8)
    (tmp_path / "cuda/bin" / missing).unlink()
    with pytest.raises(AzrError) as refusal:
        azr.doctor("paper", tmp_path / "run", SGLANG)
    assert f"{missing} was not found" in str(refusal.value)
    assert missing in fit("sampler.backend=auto placement=turns")[1].findings["sglang"]


def test_an_older_build_of_torch_suits_an_older_driver_and_a_cpu_build_none(node, monkeypatch):
    node(1, version="550.54.15")
    with monkeypatch.context() as bridged:
        bridged.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: 13000)
        assert "CUDA 13.0" in fit("learner.lora_rank=16")[1].findings["driver"]
    monkeypatch.setattr(driver, "torch_cuda", lambda: "12.6")
    assert fit("learner.lora_rank=16")[1].findings["driver"] == "550.54.15, for torch on CUDA 12.6"
    monkeypatch.setattr(driver, "torch_cuda", lambda: None)
    with pytest.raises(AzrError, match="has no CUDA"):
        fit()


def test_torchs_cuda_is_read_from_its_files():
    assert driver.torch_cuda() == torch.version.cuda


def test_a_users_own_servers_may_fill_the_other_gpus(node):
    node(8, free={0: 2, 1: 2})
    assert fit(f"learner.ranks=6 {URLS}")[1].memory.rank.limit > 70e9


@pytest.mark.parametrize(
    ("gpus", "settings", "backend"),
    [(1, SGLANG, "sglang"), (1, [], "builtin"), (0, SGLANG, "builtin"), (0, [URLS], "sglang")],
)
def test_auto_takes_sglang_where_there_are_gpus_and_it_is_installed(
    node, monkeypatch, gpus, settings, backend
):
    node(gpus)
    monkeypatch.setattr("sys.prefix", "/nowhere")
    config = load("paper-3b", ["sampler.backend=auto", "learner.lora_rank=16", *settings])
    assert fit_to_node(config)[0].sampler.backend == backend


def test_a_setting_for_sglang_is_not_ignored_in_silence(node):
    node(0)
    with pytest.raises(
        AzrError, match=r"sampler\.servers is for SGLang, which is not used because there is no"
    ):
        fit("sampler.backend=auto sampler.servers=2")


def test_gpus_are_named_by_index_in_nvmls_order(node, monkeypatch):
    node(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3, GPU-1")
    env = fit("placement=turns sampler.tensor_parallel=2", "paper-3b")[1].placement.samplers[0].env()
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("3,1", "PCI_BUS_ID")


def test_a_fault_of_nvml_is_named(node, monkeypatch):
    def mismatched():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    node(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,7")
    with pytest.raises(AzrError, match=r"Cannot read GPU 7.*CUDA_VISIBLE_DEVICES"):
        visible_gpus()
    monkeypatch.setattr(pynvml, "nvmlInit", mismatched)
    with pytest.raises(AzrError, match="The GPU driver does not work"):
        visible_gpus()


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA L40S", "L40S"),
        ("l4", "L4"),
        ("4090", "RTX 4090"),
        ("NVIDIA L40", None),
    ],
)
def test_cards_are_known_by_whole_words(name, card):
    assert card_name(name) == card


def flags_of(settings):
    config, fitted = fit(settings)
    return server_flags(
        config, fitted.hardware.shape, fitted.placement.samplers[0], fitted.memory.sampler, port=1
    ), fitted.memory


def test_a_server_is_held_to_the_memory_plan_and_has_a_graph_for_every_batch(node):
    node(4)
    flags, plan = flags_of("placement=turns sampler.tensor_parallel=4 selfplay.batch_size=64")

    def value(flag):
        return int(flags[flags.index(flag) + 1])

    assert value("--max-total-tokens") == plan.sampler.cache_tokens
    assert value("--chunked-prefill-size") == plan.sampler.prefill_tokens
    assert value("--cuda-graph-max-bs-decode") == value("--max-running-requests") > 450


def test_without_bfloat16_sglang_is_not_started(node):
    node(1, name="Tesla T4", gb=200, capability=(7, 5))
    with pytest.raises(AzrError, match="computes in float16"):
        fit("learner.lora_rank=16")
    config, fitted = fit("learner.lora_rank=16 sampler.backend=auto")
    assert (config.sampler.backend, config.dtype) == ("builtin", "float32")
    assert "no bfloat16" in fitted.findings["sglang"]


@pytest.mark.parametrize("backend", ["builtin", "sglang"])
def test_an_evaluation_takes_the_gpus_that_have_room(node, backend):
    node(3, gb=32, free={1: 3})
    config = load("paper", {"sampler.backend": backend, "evaluation.samples": 64})
    placement, budget = _place_samplers(config, QWEN["7B"], visible_gpus())
    assert spelled(placement) == (["0", "2"], "")
    assert budget.limit < 32e9
    with pytest.raises(AzrError, match="the most is 32"):
        _place_samplers(config, QWEN["14B"], visible_gpus())


def test_servers_ports_are_distinct_and_out_of_the_way():
    ports = {_free_port() for _ in range(500)}
    assert len(ports) == 500
    assert max(ports) < 22000


@pytest.mark.soak
@pytest.mark.sglang
def test_sglang_knows_every_flag_that_it_gets_on_a_gpu(node, sglang_python):
    node(4)
    flags, _ = flags_of("placement=turns sampler.tensor_parallel=2 learner.lora_rank=16 precision=float32")
    script = (
        "import argparse, json; from sglang.srt.server_args import ServerArgs\n"
        "parser = argparse.ArgumentParser(allow_abbrev=False); ServerArgs.add_cli_args(parser)\n"
        "print(json.dumps(parser.parse_known_args()[1]))"
    )
    command = [sglang_python, "-c", script, "--model-path", "m", *flags]
    printed = subprocess.check_output(command, env={"SGLANG_USE_CPU_ENGINE": "1"}, text=True)
    assert json.loads(printed.splitlines()[-1]) == []
