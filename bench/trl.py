"""A whole step (sample, grade, train, sync) beside TRL's GRPOTrainer: one core, fp32 master weights."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from random import Random
from typing import Any, NamedTuple

import torch
import transformers

from bench.learner import start_lone_rank
from bench.timing import (
    CPU_PRECISION,
    HOUR_SECONDS,
    SMALL_MODEL,
    Measurement,
    Work,
    compare,
    take_turns,
    use_one_core,
    versus,
)
from engine.config import Config, LearnerSettings
from engine.errors import require
from engine.learning.publishing import PolicyWriter
from engine.learning.trainer import Trainer
from engine.messages import Batch, Request, Sample, Update
from engine.model.folder import fetch
from engine.model.loading import load_model
from engine.model.survey import read_shape
from engine.model.tokenizer import Tokenizer
from engine.node.sampler_memory import cpu_budget
from engine.sampling.agreement import check_tokens
from engine.sampling.builtin.decoder import Decoder
from engine.selfplay.episode import Rollout
from engine.selfplay.rewards import advantages

_WORDS = "the of and to in is that for it with as on this by from at or an be are".split()  # noqa: SIM905
_ROUNDS = 2
_UNIT = "steps an hour"  # so a step counts as `HOUR_SECONDS` units of work


class _StepLoad(NamedTuple):
    """What a side samples and trains on in one step."""

    prompts: list[str]
    samples: int  # of each prompt
    new_tokens: int  # in each sample


def run() -> Iterator[Measurement]:
    use_one_core()
    start_lone_rank("gloo")
    folder = fetch(SMALL_MODEL)
    shared = _StepLoad(_prompts(count=4, tokens=192), samples=8, new_tokens=32)
    unshared = _StepLoad(_prompts(count=32, tokens=192), samples=1, new_tokens=32)
    long = _StepLoad(_prompts(count=2, tokens=64), samples=4, new_tokens=256)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        ours = _azr_step(folder, scratch)
        sides: dict[str, Work] = {
            "shared": partial(ours, shared),
            "unshared": partial(ours, unshared),
            "peer": _trl_step(folder, scratch, shared),
        }
        seen = take_turns(sides, rounds=_ROUNDS)
        # TRL computes every copy of a prompt, so its one figure stands for both of these.
        yield versus("trl", _UNIT, ours=seen["shared"], baseline=seen["peer"])
        yield versus("trl-unshared", _UNIT, ours=seen["unshared"], baseline=seen["peer"])

        peer = _trl_step(folder, scratch, long)
        yield compare("trl-long", _UNIT, ours=partial(ours, long), baseline=peer, rounds=_ROUNDS)


def _prompts(*, count: int, tokens: int) -> list[str]:
    return [" ".join(Random(index).choices(_WORDS, k=tokens)) for index in range(count)]  # a token a word


def _reward(completions: list[str], **_: object) -> list[float]:
    return [float(len(text) % 7) for text in completions]


def _azr_step(folder: Path, scratch: str) -> Callable[[_StepLoad], int]:
    """A step of azr, whose sampler and learner take turns in one process."""
    tokenizer = Tokenizer(folder)
    tokenizer.end_ids.clear()  # Both sides make exactly `new_tokens`.
    prompt_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = LearnerSettings(micro_batch_tokens=1024, recompute=False)
    config = Config(str(folder), precision=CPU_PRECISION, learner=settings)
    budget = cpu_budget(config, read_shape(folder))
    decoder = Decoder(load_model(str(folder), CPU_PRECISION), tokenizer, budget)
    trainer = Trainer(load_model(str(folder), "auto"), config, torch.device("cpu"))

    def roll_out(load: _StepLoad) -> list[Rollout]:
        prompts = prompt_tokenizer(load.prompts)["input_ids"]
        for ticket, prompt in enumerate(prompts):
            request = Request(prompt=prompt, n=load.samples, max_tokens=load.new_tokens, seed=ticket)
            decoder.submit(ticket, request)
        rollouts = []
        while not decoder.idle:
            for ticket, completions in decoder.advance():
                for completion in completions:
                    rollouts.append(Rollout(prompts[ticket], completion, tokenizer.decode(completion.tokens)))
        return rollouts

    def sync() -> None:
        check = trainer.score(check_tokens(tokenizer, config))
        weights = PolicyWriter({}).write_version(trainer.snapshot(), 1, Path(scratch), check)
        decoder.load(weights)
        shutil.rmtree(weights.folder)

    def step(load: _StepLoad) -> int:
        batch = _grade(roll_out(load))
        trainer.accumulate(batch, Update())
        trainer.step(settings.learning_rate)
        sync()
        return HOUR_SECONDS

    return step


def _grade(rollouts: list[Rollout]) -> Batch:
    """The one batch of a step, in which every response counts the same."""
    rewards = _reward([rollout.text for rollout in rollouts])
    sizes = [1] * len(rollouts)
    samples = []
    for rollout, advantage in zip(rollouts, advantages(rewards, sizes), strict=True):
        done = rollout.completion
        samples.append(
            Sample(rollout.prompt, done.tokens, done.logprobs, advantage, weight=1 / len(rollouts))
        )
    return Batch("all", samples, last=True)


def _trl_step(folder: Path, scratch: str, load: _StepLoad) -> Work:
    """A step of TRL, with no KL term, no recomputation, no logging and no saving.

    It trains in a thread, which waits for its turn before each step.
    """
    trl = require("trl", "bench")
    datasets = require("datasets", "bench")
    turns = SimpleQueue[None]()
    outcomes = SimpleQueue[BaseException | None]()

    class WaitForTurn(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.get()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            outcomes.put(None)

    config = trl.GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=CPU_PRECISION == "bfloat16",
        per_device_train_batch_size=load.samples,
        gradient_accumulation_steps=len(load.prompts),
        num_generations=load.samples,
        max_completion_length=load.new_tokens,
        generation_kwargs={"min_new_tokens": load.new_tokens},
        beta=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        max_steps=1 + _ROUNDS,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        reward_funcs=_reward,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": load.prompts}),
        callbacks=[WaitForTurn()],
    )
    threading.excepthook = lambda failure: outcomes.put(failure.exc_value)
    threading.Thread(target=trainer.train, daemon=True).start()

    def step() -> int:
        turns.put(None)
        if failure := outcomes.get():
            raise failure
        return HOUR_SECONDS

    return step
