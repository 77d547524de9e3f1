"""The packed, chunked, sharded learner against one pass of plain transformers for each sample."""

import math
import os
import shutil
from functools import partial
from itertools import chain, product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace
from safetensors.torch import load_file

from engine.config import Config, LearnerSettings
from engine.learning.checkpoint import CheckpointWriter, read_weights, restore
from engine.learning.publishing import Publisher
from engine.learning.trainer import MASTER, whole
from engine.messages import Batch, LearnerSetup, ModelSource, Sample, Update
from engine.model.survey import read_shape
from tests.naive import BUDGETS, gradient_error, make_samples, make_trainer
from tests.tiny import ARCHITECTURES, plain_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("tokens", "keeps"), [(4096, "gradients"), (64, "shards")])
def test_gradients_match_the_naive_loss(one_rank, tiny_models, architecture, tokens, keeps):
    settings = LearnerSettings(micro_batch_tokens=tokens, recompute=keeps == "shards", entropy_bonus=0.3)
    budget = replace(BUDGETS[keeps], chunk_logits=7 * 320)
    assert gradient_error(tiny_models(architecture), settings, budget=budget) < 1e-4


@pytest.mark.parametrize("experiment", [{"kl_weight": 0.5}, {"importance_cap": 2.0}], ids=str)
def test_the_kl_penalty_and_decoupled_ppo_match_their_naive_losses(one_rank, tiny, experiment):
    assert gradient_error(tiny, LearnerSettings(micro_batch_tokens=64, **experiment)) < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("options", [{"recompute": False}, {"kl_weight": 0.5}], ids=str)
def test_lora_gradients_match_plain_pefts(one_rank, tiny_models, architecture, options):
    settings = LearnerSettings(lora_rank=4, micro_batch_tokens=64, **options)
    assert gradient_error(tiny_models(architecture), settings) < 1e-4


@pytest.mark.parametrize("idle", [range(0, 10, 2), range(4), range(4, 10)], ids=["some", "first", "last"])
def test_samples_with_no_advantage_are_left_out_and_the_gradient_stays(one_rank, tiny, idle):
    settings = LearnerSettings(micro_batch_tokens=64, entropy_bonus=0)
    assert gradient_error(tiny, settings, idle=idle) < 1e-4


@pytest.mark.parametrize(
    ("options", "runs"), [({}, False), ({"entropy_bonus": 0.1}, True), ({"kl_weight": 0.1}, True)]
)
def test_they_are_run_only_if_another_term_needs_them(one_rank, tiny, options, runs):
    trainer = make_trainer(tiny, LearnerSettings(**{"entropy_bonus": 0} | options))
    update = Update()
    trainer.accumulate(Batch("only", [Sample([1, 2], [3], [0.0], advantage=0, weight=1)], last=True), update)
    assert (update.tokens > 0) == ("only" in update.stats) == runs
    assert trainer.step(0.1) is not None


def test_frozen_weights_get_no_gradient_wider_copy_or_optimizer_state(one_rank, tiny):
    trainer = make_trainer(tiny, LearnerSettings(lora_rank=4, kl_weight=0.5), "bfloat16")
    trainer.accumulate(Batch("only", make_samples(plain_model(tiny)), last=True), Update())
    frozen = [weight for name, weight in trainer.model.named_parameters() if ".lora_" not in name]
    assert {(weight.dtype, weight.grad) for weight in frozen} == {(torch.bfloat16, None)}
    assert all(".lora_" in key for key in trainer.state())
    masters = sum(tensor.numel() for key, tensor in trainer.state().items() if key.endswith(MASTER))
    assert masters == read_shape(tiny).adapter_parameters(4)


def test_a_snapshot_stays_as_it_was_while_training_goes_on(one_rank, tiny):
    trainer = make_trainer(tiny, LearnerSettings())
    snapshot = trainer.snapshot()
    trainer.accumulate(Batch("only", make_samples(plain_model(tiny)), last=True), Update())
    trainer.step(0.1)
    assert all(snapshot[name].equal(weight) for name, weight in plain_model(tiny).named_parameters())


@pytest.mark.soak
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_compiled_layers_give_the_same_gradients(one_rank, tiny, lora_rank):
    assert (
        gradient_error(tiny, LearnerSettings(micro_batch_tokens=64, compile=True, lora_rank=lora_rank)) < 1e-4
    )


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bf16_compute_keeps_fp32_gradients_close(one_rank, tiny, lora_rank):
    assert (
        gradient_error(tiny, LearnerSettings(clip=0.99, ratio_cap=1e3, lora_rank=lora_rank), "bfloat16")
        < 0.15
    )


def compare_on_rank(rank, folder, scratch):
    dist.init_process_group("gloo", init_method=f"file://{scratch}/rendezvous", rank=rank, world_size=2)
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    for lora_rank, budget in product((0, 4), BUDGETS.values()):
        settings = LearnerSettings(micro_batch_tokens=64, lora_rank=lora_rank)
        for sizes in ((4, 6), (1, 1)):  # with batches of one, the second rank never has a sample
            assert gradient_error(folder, settings, sizes=sizes, budget=budget) < 1e-4
        assert gradient_error(folder, replace(settings, kl_weight=0.5), sizes=(1, 4), budget=budget) < 1e-4
    for lora_rank in (0, 4):
        train_and_save(folder, lora_rank, scratch / f"lora-{lora_rank}")
    dist.destroy_process_group()


def train_and_save(folder, lora_rank, checkpoints, version=0):
    """Takes steps up to the third, with a checkpoint after each while the next one trains."""
    trainer = make_trainer(folder, LearnerSettings(lora_rank=lora_rank))
    resume = str(checkpoints / f"partial-{version}") if version else None
    model = ModelSource(str(folder), "tiny")
    setup = LearnerSetup(
        Config("none", precision="float32"),
        model,
        str(checkpoints.parent),
        str(checkpoints),
        [1, 2, 3],
        version,
        resume,
    )
    saves = []
    published = []
    group = dist.new_group(backend="gloo")
    publisher = Publisher(trainer, setup, published.append)
    saver = CheckpointWriter(trainer, setup, saves.append, group)
    if resume:
        restore(trainer, resume, group)
    samples = make_samples(plain_model(folder))
    for step in range(version, 3):
        trainer.accumulate(Batch("only", samples[step::3], last=True), Update())
        trainer.step(1e-3)
        publisher.publish(step + 1, Update())
        saver.save(step + 1, background=step < 2)
    publisher.wait()
    assert [(saved.version, saved.error) for saved in saves] == [(v + 1, None) for v in range(version, 3)]
    if dist.get_rank() == 0 and not lora_rank:
        # Each rank wrote a part of the version, and together they hold what the checkpoint does.
        weights = published[-1].weights
        parts = [load_file(file) for file in Path(weights.folder).glob("*.safetensors")]
        whole = load_file(checkpoints / "partial-3-last/model.safetensors")
        assert len(parts) == dist.get_world_size()
        assert sorted(chain(*parts)) == sorted(whole) == sorted(weights.fingerprints)
        assert all(tensor.equal(whole[name]) for part in parts for name, tensor in part.items())


def test_two_ranks_give_the_gradients_of_one_and_their_checkpoint_resumes_on_one(one_rank, tiny, tmp_path):
    torch.multiprocessing.spawn(compare_on_rank, (tiny, tmp_path), nprocs=2)
    for lora_rank in (0, 4):
        folder = tmp_path / f"lora-{lora_rank}"
        assert_resumes(folder, partial(train_and_save, tiny, lora_rank, folder, version=1))


def resume_on_rank(rank, folder, checkpoints):
    dist.init_process_group("gloo", init_method=f"file://{checkpoints}/rendezvous", rank=rank, world_size=2)
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    train_and_save(folder, 0, checkpoints, version=1)
    dist.destroy_process_group()


def test_a_lone_ranks_checkpoint_resumes_on_two(one_rank, tiny, tmp_path):
    folder = tmp_path / "checkpoints"
    train_and_save(tiny, 0, folder)
    assert_resumes(folder, lambda: torch.multiprocessing.spawn(resume_on_rank, (tiny, folder), nprocs=2))


def assert_resumes(folder, resume):
    """Going on from the first checkpoint ends where the unbroken run did."""
    first = read_weights(folder / "partial-1", torch.float32)
    unbroken = read_weights(folder / "partial-3-last", torch.float32)
    shutil.rmtree(folder / "partial-2")
    shutil.rmtree(folder / "partial-3-last")
    resume()
    for name, resumed in read_weights(folder / "partial-3-last", torch.float32).items():
        assert (resumed - unbroken[name]).norm() < 0.01 * (first[name] - unbroken[name]).norm(), name


def step_on(folder, sample, **settings):
    trainer = make_trainer(folder, LearnerSettings(**settings), temperature=1.0)
    before = [whole(parameter).clone() for parameter in trainer.model.parameters()]
    trainer.accumulate(Batch("only", [sample], last=True), Update())
    norm = trainer.step(1e-6)
    moved = [(whole(p) != old).flatten() for p, old in zip(trainer.model.parameters(), before, strict=True)]
    return norm, float(torch.cat(moved).float().mean())


def test_a_step_of_1e_6_moves_the_master_weights(one_rank, tiny):
    norm, moved = step_on(tiny, Sample([1, 2, 3], [4, 5], [-6.0, -6.0], 1.0, 1.0))
    assert norm > 0
    assert moved > 0.9


@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_a_ratio_that_would_overflow_leaves_the_gradient_finite(one_rank, tiny, advantage):
    norm, _ = step_on(tiny, Sample([1, 2, 3], [4, 5], [-1e4, -6.0], advantage, 1.0))
    assert math.isfinite(norm)


def test_a_gradient_that_is_not_finite_skips_the_update(one_rank, tiny):
    assert step_on(tiny, Sample([1, 2, 3], [4, 5], [-6.0, -6.0], 1.0, math.inf)) == (None, 0)
