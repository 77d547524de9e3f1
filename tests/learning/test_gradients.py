"""The packed, chunked, sharded learner against one pass of plain transformers for each sample."""

import math
import shutil

import pytest
import torch
import torch.distributed as dist

from engine.config import Config, Learner
from engine.errors import AzrError
from engine.learning import loss
from engine.learning.checkpoint import Checkpoints, read_weights
from engine.learning.trainer import Trainer
from engine.messages import Batch, LearnerSetup, Sample, Update
from engine.model import load_model
from tests.naive import CPU, TEMPERATURE, gradient_error, make_samples
from tests.tiny import ARCHITECTURES, make_model, plain_model


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("budget", "recompute"), [(4096, False), (64, True)])
def test_gradients_match_the_naive_loss(one_rank, tiny_models, monkeypatch, architecture, budget, recompute):
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 7 * 320)
    settings = Learner(micro_batch_tokens=budget, recompute=recompute, entropy_bonus=0.3)
    assert gradient_error(tiny_models(architecture), settings) < 1e-4


@pytest.mark.parametrize("experiment", [{"kl_weight": 0.5}, {"importance_cap": 2.0}], ids=str)
def test_the_kl_tether_and_decoupled_ppo_match_their_naive_losses(one_rank, tiny, experiment):
    assert gradient_error(tiny, Learner(micro_batch_tokens=64, **experiment)) < 1e-4


@pytest.mark.soak
def test_compiled_layers_give_the_same_gradients(one_rank, tiny):
    assert gradient_error(tiny, Learner(micro_batch_tokens=64, compile=True)) < 1e-4


def test_bf16_compute_keeps_fp32_gradients_close(one_rank, tiny):
    assert gradient_error(tiny, Learner(clip=0.99, ratio_cap=1e3), torch.bfloat16) < 0.15


def compare_on_rank(rank, folder, rendezvous):
    from engine.learning import trainer

    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    for roomy in (True, False):
        trainer.has_room = lambda *_, roomy=roomy: roomy
        for sizes in ((4, 6), (1, 1)):  # with batches of one, the second rank never has a sample
            assert gradient_error(folder, Learner(micro_batch_tokens=64), sizes=sizes) < 1e-4
    assert gradient_error(folder, Learner(micro_batch_tokens=64, kl_weight=0.5), sizes=(1, 4)) < 1e-4
    train_and_save(folder, rendezvous.parent)
    dist.destroy_process_group()


def train_and_save(folder, checkpoints, version=0):
    """Takes steps up to the third, with a checkpoint after each while the next one trains."""
    settings, resume = (
        Learner(learning_rate=1e-3),
        str(checkpoints / f"partial-{version}") if version else None,
    )
    trainer = Trainer(load_model(str(folder), "auto", 128), settings, TEMPERATURE, CPU, torch.float32)
    setup, saves = LearnerSetup(Config("none"), "", "", str(checkpoints), version, resume), []
    saver = Checkpoints(trainer, setup, saves.append, dist.new_group(backend="gloo"))
    samples = make_samples(plain_model(folder))
    for step in range(version, 3):
        trainer.accumulate(Batch("only", samples[step::3], last=True), Update())
        trainer.step()
        saver.save(step + 1, background=step < 2)
    assert [(saved.version, saved.error) for saved in saves] == [(v + 1, None) for v in range(version, 3)]


def test_two_ranks_give_the_gradients_of_one_and_their_checkpoint_resumes_on_one(one_rank, tiny, tmp_path):
    torch.multiprocessing.spawn(compare_on_rank, (tiny, tmp_path / "rendezvous"), nprocs=2)
    first, unbroken = (read_weights(tmp_path / f"partial-{version}", torch.float32) for version in (1, 3))
    shutil.rmtree(tmp_path / "partial-2")
    shutil.rmtree(tmp_path / "partial-3")
    train_and_save(tiny, tmp_path, version=1)
    for name, resumed in read_weights(tmp_path / "partial-3", torch.float32).items():
        assert (resumed - unbroken[name]).norm() < 0.01 * (first[name] - unbroken[name]).norm(), name


def step_on(folder, sample, **settings):
    trainer = Trainer(load_model(str(folder), "auto", 128), Learner(**settings), 1.0, CPU, torch.float32)
    before = [parameter.full_tensor().clone() for parameter in trainer.model.parameters()]
    trainer.accumulate(Batch("only", [sample], last=True), Update())
    norm = trainer.step()
    moved = [
        (p.full_tensor() != old).flatten() for p, old in zip(trainer.model.parameters(), before, strict=True)
    ]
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


@pytest.mark.parametrize(("architecture", "settings"), [("mistral", {"sliding_window": 16}), ("gemma2", {})])
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, architecture, settings):
    with pytest.raises(AzrError, match=f"cannot train this {architecture}"):
        load_model(str(make_model(tmp_path, architecture, **settings)), "auto", 128)
