"""TRL's GRPOTrainer at its fastest here: its best pass size, and no KL term, recomputation, log or save."""

import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import peft
import torch
import transformers

from bench.step_loads import StepLoad, reward
from bench.timing import CPU_PRECISION, Work
from engine.errors import require
from engine.model.loading import torch_dtype

trl = require("trl", "bench")
datasets = require("datasets", "bench")

_PASS_SIZES = (1, 2, 4, 8, 16, 32)
_LEAST_TRIAL_SAMPLES = 8
_HOPELESS = 0.95  # Once a size falls to this share of the best rate, no larger one is tried.


def best_pass_size(folder: Path, scratch: str, load: StepLoad) -> int:
    """The samples to a pass with which TRL trains fastest, in a trial of each size on a part of the load."""

    def rate(size: int, least_samples: int) -> float:
        samples = max(size, least_samples)
        prompts = load.prompts[:samples]
        part = load._replace(prompts=prompts, samples=samples // len(prompts))
        return _training_rate(folder, scratch, part, size)

    rate(1, least_samples=2)  # to warm up
    rates: dict[int, float] = {}
    for size in _PASS_SIZES:
        if size <= load.size:
            rates[size] = rate(size, _LEAST_TRIAL_SAMPLES)
            if rates[size] < _HOPELESS * max(rates.values()):
                break
    print("TRL's trials, in samples a second:", rates)
    return max(rates, key=lambda size: rates[size])


def _training_rate(folder: Path, scratch: str, load: StepLoad, pass_size: int) -> float:
    """The samples a second of one step's passes, which begin once it has its rewards."""
    marks = []

    def mark_rewards(completions: list[str], **_: object) -> list[float]:
        marks.append(time.perf_counter())
        return list(map(reward, completions))

    class MarkLastPass(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

    _trainer(folder, scratch, load, pass_size, 1, mark_rewards, MarkLastPass()).train()
    start, end = marks
    return load.size / (end - start)


def trl_step(folder: Path, scratch: str, load: StepLoad, pass_size: int, steps: int) -> Work:
    """A step, counted in response tokens. TRL trains in a thread, which waits for its turn before each."""
    turns = SimpleQueue[None]()
    outcomes = SimpleQueue[BaseException | None]()
    tokens = []

    def count_and_reward(completions: list[str], completion_ids: list[list[int]], **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return list(map(reward, completions))

    class WaitForTurn(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.get()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            outcomes.put(None)

    trainer = _trainer(folder, scratch, load, pass_size, steps, count_and_reward, WaitForTurn())
    threading.excepthook = lambda failure: outcomes.put(failure.exc_value)
    threading.Thread(target=trainer.train, daemon=True).start()

    def step() -> int:
        turns.put(None)
        if failure := outcomes.get():
            raise failure
        return tokens.pop()

    return step


def _trainer(
    folder: Path, scratch: str, load: StepLoad, pass_size: int, steps: int, rewards: Any, callback: Any
) -> Any:
    config = trl.GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=CPU_PRECISION == "bfloat16",
        per_device_train_batch_size=pass_size,
        gradient_accumulation_steps=load.size // pass_size,
        num_generations=load.samples if load.samples > 1 else load.size,
        max_completion_length=load.new_tokens,
        generation_kwargs=None if load.ends_by_itself else {"min_new_tokens": load.new_tokens},
        beta=0.0,
        activation_checkpointing=False,
        optim="adamw_torch_fused",
        max_steps=steps,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = peft.LoraConfig(r=load.lora_rank, target_modules="all-linear") if load.lora_rank else None
    weights_dtype = torch_dtype(CPU_PRECISION) if adapters else torch.float32  # Only masters need fp32.
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=weights_dtype),
        reward_funcs=rewards,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": load.prompts}),
        callbacks=[callback],
        peft_config=adapters,
    )
    if load.samples == 1:  # TRL wants groups, so all of the step's prompts make one.
        order = list(range(load.size)) * config.gradient_accumulation_steps
        trainer._get_train_sampler = lambda *_: order
    return trainer
