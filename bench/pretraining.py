"""Makes a model of two million parameters that can play in the compact style, but plays badly.

It reads a few minutes of scripts from the tuning families, and some of their answers are wrong.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from engine.config import SelfPlay
from engine.evaluation.families import Family
from engine.selfplay.kinds import KINDS
from engine.selfplay.task import Task
from engine.selfplay.task_file import TaskLine
from sandbox import usable_cores

_END = "<|end|>"
_VOCABULARY = 512
_UPDATES = 1500
_SCRIPTS_IN_A_BATCH = 24
_LEARNING_RATE = 3e-3
_RIGHT_SHARE = 0.7


def pretrain(
    folder: Path, families: Mapping[str, Family], play: SelfPlay, unseen: Sequence[TaskLine]
) -> None:
    """Saves the model and its tokenizer in `folder`. None of the `unseen` tasks is put to it."""
    scripts = _scripts(list(families.values()), play, set(map(repr, unseen)))
    tokenizer = _train_tokenizer(list(islice(scripts, 5000)))
    torch.manual_seed(0)
    torch.set_num_threads(usable_cores())
    model = _new_model(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, total_steps=_UPDATES, pct_start=0.05, cycle_momentum=False
    )
    start = time.perf_counter()
    for update, texts in enumerate(islice(_batches(scripts), _UPDATES), 1):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = model(batch.input_ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rate.step()
        if update % 250 == 0:
            print(
                f"pretraining: update {update}, loss {loss.item():.3f}, {time.perf_counter() - start:.0f} s"
            )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _batches(scripts: Iterator[str]) -> Iterator[list[str]]:
    """Batches of scripts that are about as long as each other, so that little is padding."""
    rng = Random(0)
    while True:
        pool = sorted(islice(scripts, 16 * _SCRIPTS_IN_A_BATCH), key=len)
        starts = rng.sample(range(0, len(pool), _SCRIPTS_IN_A_BATCH), 16)
        yield from (pool[start : start + _SCRIPTS_IN_A_BATCH] for start in starts)


def _scripts(families: Sequence[Family], play: SelfPlay, unseen: set[str]) -> Iterator[str]:
    """Prompts of all kinds and both roles, each with a reply."""
    rng = Random(0)
    while True:
        kind = rng.choice(play.kinds)
        line = rng.choice(families).draw(kind, rng)
        if repr(line) in unseen:
            continue
        task = _run(line, play)
        if rng.random() < 0.2:
            yield _proposal(kind, task, play)
            continue
        answered = task if rng.random() < _RIGHT_SHARE else _run(rng.choice(families).draw(kind, rng), play)
        prompt = KINDS[kind].solve["compact"].render(play, task=task)
        yield prompt + _answer(kind, answered)


def _run(line: TaskLine, play: SelfPlay) -> Task:
    """The task with its outputs. The families are this project's own code, so they need no sandbox."""
    assert line.program is not None
    inputs = line.inputs or (line.input or "",)
    scope: dict[str, Any] = {}
    exec(line.program, scope)
    return Task(line.program, inputs, tuple(repr(eval(f"f({arguments})", scope)) for arguments in inputs))


def _proposal(kind: str, task: Task, play: SelfPlay) -> str:
    calls = [f"print(f({arguments}))\n" for arguments in task.inputs]
    if kind == "induction":
        prompt = KINDS[kind].propose["compact"].render(play, references=[task])
        return prompt.removesuffix("print(f") + "".join(calls[::-1]) + "```"
    return f"```python\n{task.program}\n\n{calls[0]}```"


def _answer(kind: str, task: Task) -> str:
    replies = {
        "deduction": f" {task.outputs[0]}\n",
        "abduction": f"{task.inputs[0]})\n",
        "induction": task.program.removeprefix("def f(") + "\n```",
    }
    return replies[kind]


def _train_tokenizer(scripts: list[str]) -> Any:
    """One whose tokens never run past a bracket or `==`, so that every prompt ends where a token does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split("(", "merged_with_previous"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(scripts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)


def _new_model(tokenizer: Any) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=_VOCABULARY,
        hidden_size=192,
        intermediate_size=576,
        num_hidden_layers=4,
        num_attention_heads=6,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.AutoModelForCausalLM.from_config(config)
