"""A whole step (sample, grade, train, sync) beside TRL's GRPOTrainer: one core, fp32 master weights."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import torch
import transformers

from bench.decoding import complete
from bench.learner import best_matmul_rate, start_lone_rank
from bench.step_loads import LOADS, StepLoad, reward
from bench.timing import CPU_PRECISION, SMALL_MODEL, Measurement, take_turns, use_one_core, versus
from bench.trl_peer import best_pass_size, trl_step
from engine.config import Config, LearnerSettings
from engine.learning.publishing import Publisher
from engine.learning.trainer import Trainer
from engine.messages import Batch, LearnerSetup, Published, Sample, Update
from engine.model.folder import locate_whole
from engine.model.loading import load_model, load_to_train
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.agreement import check_tokens
from engine.sampling.builtin.decoder import Decoder
from engine.selfplay.episode import Rollout
from engine.selfplay.rewards import advantages

_ROUNDS = 2


def run(row: str) -> Iterator[Measurement]:
    use_one_core()
    start_lone_rank("gloo")
    load = LOADS[row]
    folder = Path(locate_whole(SMALL_MODEL).folder)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        pass_size = best_pass_size(folder, scratch, load)
        ours = _AzrStep(load, scratch)
        peer = trl_step(folder, scratch, load, pass_size, steps=1 + _ROUNDS)
        seen = take_turns({"ours": ours, "peer": peer}, rounds=_ROUNDS)
    flops_rate = median(seen["ours"].rates) * ours.flops / ours.tokens
    note = (
        f"azr at {flops_rate / best_matmul_rate():.0%} of this core's best matmul, "
        f"TRL at {pass_size} samples a pass, responses of {min(ours.lengths)} to {max(ours.lengths)} tokens"
    )
    yield versus(row, "response tokens/s", ours=seen["ours"], baseline=seen["peer"], note=note)


class _AzrStep:
    """A step of azr, counted in response tokens. Its sampler and learner take turns in one process."""

    def __init__(self, load: StepLoad, scratch: str) -> None:
        self.lengths: list[int] = []  # of all responses so far
        self.flops = 0.0
        self._load = load
        self._version = 0
        source = locate_whole(SMALL_MODEL)
        folder = Path(source.folder)
        self._shape = read_shape(folder)
        self._tokenizer = Tokenizer(folder)
        if not load.ends_by_itself:
            self._tokenizer.end_ids.clear()
        self._prompt_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        settings = LearnerSettings(micro_batch_tokens=1024, recompute=False, lora_rank=load.lora_rank)
        self._config = config = Config(SMALL_MODEL, precision=CPU_PRECISION, learner=settings)
        budget = cpu_budget(config, self._shape)
        self._decoder = Decoder(load_model(source.folder, CPU_PRECISION), self._tokenizer, budget)
        self._trainer = Trainer(load_to_train(source.folder, CPU_PRECISION), config, torch.device("cpu"))
        self._published: list[Published] = []
        setup = LearnerSetup(config, source, scratch, scratch, check_tokens(self._tokenizer, config))
        self._publisher = Publisher(self._trainer, setup, self._published.append)

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def __call__(self) -> int:
        rollouts = self._roll_out()
        update = Update()
        self._trainer.accumulate(_grade(rollouts), update)
        self._trainer.step(self._config.learner.learning_rate)
        self._sync(update)
        lengths = [len(rollout.completion.tokens) for rollout in rollouts]
        self.lengths += lengths
        self.flops += update.flops
        return sum(lengths)

    def _roll_out(self) -> list[Rollout]:
        load = self._load
        prompts = self._prompt_tokenizer(load.prompts)["input_ids"]
        first_seed = self._version * len(prompts)
        replies = complete(
            self._decoder, prompts, samples=load.samples, limit=load.new_tokens, first_seed=first_seed
        )
        rollouts = []
        for prompt, completions in zip(prompts, replies, strict=True):
            rollouts += [Rollout(prompt, done, self._tokenizer.decode(done.tokens)) for done in completions]
            lengths = [len(done.tokens) for done in completions]
            self.flops += self._shape.training_flops(len(prompt), lengths) / 3  # the forward pass's
        return rollouts

    def _sync(self, update: Update) -> None:
        self._version += 1
        self._publisher.publish(self._version, update)
        self._publisher.wait()
        weights = self._published.pop().weights
        self._decoder.load(weights)
        shutil.rmtree(weights.folder)


def _grade(rollouts: Sequence[Rollout]) -> Batch:
    """The one batch of a step, in which every response counts the same."""
    rewards = [reward(rollout.text) for rollout in rollouts]
    sizes = [1] * len(rollouts)
    samples = []
    for rollout, advantage in zip(rollouts, advantages(rewards, sizes), strict=True):
        assert advantage, "Every sample must be trained on."
        done = rollout.completion
        samples.append(
            Sample(rollout.prompt, done.tokens, done.logprobs, advantage, weight=1 / len(rollouts))
        )
    return Batch("all", samples, last=True)
