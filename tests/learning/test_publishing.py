"""Versions pass through one buffer, and checkpoints do not hold them up."""

import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from engine.config import Config, LearnerSettings
from engine.learning import publishing
from engine.learning.checkpoint import CheckpointWriter, read_weights
from engine.learning.publishing import PolicyWriter, Publisher, fingerprints
from engine.learning.snapshot import host_tensors
from engine.messages import Batch, LearnerSetup, ModelSource, Sample, Update
from engine.model.files import WEIGHTS
from tests.naive import make_trainer

PATIENCE = 60


class Rank:
    """A trainer with its publisher and its checkpoints, and what they have reported."""

    def __init__(self, model, folder):
        source = ModelSource(str(model), "tiny")
        setup = LearnerSetup(
            Config("none", precision="float32"), source, str(folder), str(folder), check_tokens=[1, 2, 3]
        )
        self.published = []
        self.saved = []
        self.trainer = make_trainer(model, LearnerSettings())
        self.publisher = Publisher(self.trainer, setup, self.published.append)
        group = dist.new_group(backend="gloo")
        self.checkpoints = CheckpointWriter(self.trainer, setup, self.saved.append, group)

    def advance_to(self, version):
        sample = Sample([1, 2, 3], [4, 5], [-6.0, -6.0], 1.0, 1.0)
        self.trainer.accumulate(Batch("only", [sample], last=True), Update())
        self.trainer.step(0.1)
        self.publisher.publish(version, Update())

    def finish(self, version):
        self.checkpoints.save(version, background=False)
        self.publisher.wait()

    def assert_each_checkpoint_holds_its_version(self, versions):
        assert [(saved.version, saved.error) for saved in self.saved] == [(v, None) for v in versions]
        folders = {report.weights.version: Path(report.weights.folder) for report in self.published}
        for saved in self.saved:
            masters = read_weights(Path(saved.folder), torch.float32)
            for folder in (Path(saved.folder), folders[saved.version]):
                torch.testing.assert_close(load_file(folder / WEIGHTS), masters, rtol=0, atol=0)


@pytest.fixture
def rank(one_rank, tiny, tmp_path):
    return Rank(tiny, tmp_path)


def test_every_snapshot_goes_to_the_same_buffer(rank):
    first = rank.trainer.snapshot()
    second = rank.trainer.snapshot()
    assert len({tensor.untyped_storage().data_ptr() for tensor in (*first.values(), *second.values())}) == 1


def test_tensors_of_odd_sizes_in_one_buffer_are_written_as_if_they_were_apart(tmp_path):
    apart = {"odd": torch.randn(3).bfloat16(), "even": torch.randn(4, 2).bfloat16()}
    together = host_tensors(apart, torch.bfloat16, pinned=False)
    for name, tensor in apart.items():
        together[name].copy_(tensor)
    written = []
    for tensors in (together, apart):
        PolicyWriter({}).write(tensors, tmp_path)
        written.append((tmp_path / WEIGHTS).read_bytes())
    assert written[0] == written[1]
    assert fingerprints(together) == fingerprints(apart)


def test_a_checkpoint_gathers_no_snapshot_of_its_own(rank, monkeypatch):
    for version, background in ((1, True), (2, False)):
        rank.advance_to(version)
        with monkeypatch.context() as patch:
            patch.setattr(rank.trainer, "snapshot", None)
            rank.checkpoints.save(version, background)
    rank.finish(2)
    rank.assert_each_checkpoint_holds_its_version([1, 2])


def test_versions_go_on_while_a_checkpoint_waits_for_its_disk(rank, monkeypatch):
    disk_answers = threading.Event()
    save_file = publishing.save_file

    def stalling(tensors, file, **options):
        if file.parent.name == "partial-1":
            assert disk_answers.wait(PATIENCE)
        save_file(tensors, file, **options)

    monkeypatch.setattr(publishing, "save_file", stalling)
    rank.advance_to(1)
    rank.checkpoints.save(1, background=True)
    rank.advance_to(2)
    rank.advance_to(3)
    rank.publisher.wait()
    assert (len(rank.published), rank.saved) == (3, [])
    disk_answers.set()
    rank.finish(3)
    rank.assert_each_checkpoint_holds_its_version([1, 3])


def test_a_model_file_that_cannot_be_written_is_reported_and_tried_again_at_the_end(rank, tmp_path):
    (tmp_path / "partial-1" / WEIGHTS).mkdir(parents=True)
    rank.advance_to(1)
    rank.checkpoints.save(1, background=True)
    rank.finish(1)
    failed, retried = rank.saved
    assert "directory" in failed.error
    assert (retried.version, retried.error) == (1, None)
