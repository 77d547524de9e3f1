"""A whole step (sample, grade, train, sync) beside TRL's GRPOTrainer: one core, fp32 master weights."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from random import Random
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch._C._distributed_c10d import HashStore

from bench.timing import CPU_PRECISION, SMALL_MODEL, Result, compare, take_turns, use_one_core, versus
from engine.config import Config, LearnerSettings, SamplerSettings
from engine.errors import require
from engine.learning.publishing import PolicyWriter
from engine.learning.trainer import Trainer
from engine.messages import Batch, Request, Sample, Update
from engine.model.folder import fetch
from engine.model.loading import load_model
from engine.model.tokenizer import Tokenizer
from engine.sampling.agreement import check_tokens
from engine.sampling.builtin.decoder import Decoder
from engine.selfplay.rewards import advantages

_CPU = torch.device("cpu")
_WORDS = "the of and to in is that for it with as on this by from at or an be are".split()  # noqa: SIM905
_ROUNDS = 2


def run() -> Iterator[Result]:
    use_one_core()
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        folder = fetch(SMALL_MODEL)
        ours = _azr(folder, scratch)
        # TRL computes every copy of a prompt, so its one figure stands for both of these.
        sides: dict[str, Callable[[], int]] = {
            "trl": partial(ours, _prompts(4, 192), 8, 32),
            "trl-unshared": partial(ours, _prompts(32, 192), 1, 32),
            "peer": _trl(folder, scratch, _prompts(4, 192), 8, 32),
        }
        seen = take_turns(sides, _ROUNDS)
        yield from (
            versus(name, "steps an hour", seen[name], seen["peer"]) for name in ("trl", "trl-unshared")
        )
        long = _prompts(2, 64), 4, 256
        yield compare(
            "trl-long", "steps an hour", partial(ours, *long), _trl(folder, scratch, *long), _ROUNDS
        )


def _prompts(count: int, tokens: int) -> list[str]:
    return [" ".join(Random(index).choices(_WORDS, k=tokens)) for index in range(count)]  # a token a word


def _reward(completions: list[str], **_: object) -> list[float]:
    return [float(len(text) % 7) for text in completions]


def _azr(folder: Path, scratch: str) -> Callable[[list[str], int, int], int]:
    """The sampler and the learner of a run, taking turns in one process."""
    tokenizer = Tokenizer(folder)
    plain = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.end_ids.clear()  # both sides make exactly `new` tokens
    decoder = Decoder(load_model(str(folder), CPU_PRECISION, 512), tokenizer, SamplerSettings())
    settings = LearnerSettings(micro_batch_tokens=1024, recompute=False)
    config = Config(str(folder), precision=CPU_PRECISION, learner=settings)
    trainer = Trainer(load_model(str(folder), "auto", 512), config, _CPU)

    def step(texts: list[str], n: int, new: int) -> int:
        prompts = plain(texts)["input_ids"]
        replies = []
        for ticket, prompt in enumerate(prompts):
            decoder.submit(ticket, Request(prompt=prompt, n=n, max_tokens=new, seed=ticket))
        while not decoder.idle:
            replies += decoder.advance()
        made = [(prompts[ticket], sample) for ticket, samples in replies for sample in samples]
        scores = advantages(_reward([tokenizer.decode(sample.tokens) for _, sample in made]), [1] * len(made))
        samples = [
            Sample(p, s.tokens, s.logprobs, z, 1 / len(made)) for (p, s), z in zip(made, scores, strict=True)
        ]
        trainer.accumulate(Batch("all", samples, last=True), Update())
        trainer.step()
        check = trainer.score(check_tokens(tokenizer, config))
        weights = PolicyWriter({}).write_version(trainer.snapshot(), 1, Path(scratch), check)
        decoder.load(weights)
        shutil.rmtree(weights.folder)
        return 3600

    return step


def _trl(folder: Path, scratch: str, texts: list[str], n: int, new: int) -> Callable[[], int]:
    """It trains in a thread that waits between steps. No KL term, no recomputation, no logging, no saving."""
    trl = require("trl", "bench")
    datasets = require("datasets", "bench")
    turns = SimpleQueue[None]()
    steps = SimpleQueue[BaseException | None]()

    class Gate(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.get()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.put(None)

    config = trl.GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=CPU_PRECISION == "bfloat16",
        per_device_train_batch_size=n,
        gradient_accumulation_steps=len(texts),
        num_generations=n,
        max_completion_length=new,
        generation_kwargs={"min_new_tokens": new},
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
        train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
        callbacks=[Gate()],
    )
    threading.excepthook = lambda failure: steps.put(failure.exc_value)
    threading.Thread(target=trainer.train, daemon=True).start()

    def step() -> int:
        turns.put(None)
        if failure := steps.get():
            raise failure
        return 3600

    return step
