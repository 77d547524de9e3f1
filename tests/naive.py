"""The learner's loss and gradients, from one pass of plain transformers for each sample."""

import random

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from engine.config import Config, SelfPlay
from engine.learning.trainer import MASTER, Trainer, whole
from engine.messages import Batch, RankBudget, Sample, Update
from engine.model.loading import load_to_train
from tests.tiny import adapted, perturbed, plain_distributions, plain_logprobs, plain_model, trained

CPU = torch.device("cpu")
TEMPERATURE = 0.7
# By what a rank keeps between passes.
BUDGETS = {
    "shards": RankBudget(whole_weights=False, whole_gradients=False),
    "weights": RankBudget(whole_gradients=False),
    "gradients": RankBudget(),
}
ROOMY = BUDGETS["gradients"]


@torch.no_grad()
def make_samples(model):
    """Shared and lone prompts, one-token ones, and ratios on every side of the clip and the cap."""
    rng = random.Random(0)
    samples = []
    for prompt_length, lengths in [(9, [5, 1, 12]), (1, [3, 4]), (30, [7]), (14, [40, 25, 2]), (3, [90])]:
        prompt = rng.choices(range(256), k=prompt_length)
        for length in lengths:
            tokens = rng.choices(range(256), k=length)
            logprobs = [
                p + rng.gauss(0, 1) for p in plain_logprobs(model, prompt, tokens, TEMPERATURE).tolist()
            ]
            samples.append(Sample(prompt, tokens, logprobs, rng.gauss(0, 1), rng.random()))
    rng.shuffle(samples)
    return samples


def naive_loss(model, start, samples, settings):
    total = 0
    for sample in samples:
        logprobs = plain_distributions(model, sample.prompt, sample.tokens, TEMPERATURE)
        ratio = (logprobs[range(len(sample.tokens)), sample.tokens] - torch.tensor(sample.logprobs)).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        gain = torch.minimum(ratio * sample.advantage, clipped * sample.advantage)
        if sample.advantage < 0:
            gain = gain.clamp(min=settings.ratio_cap * sample.advantage)
        if settings.importance_cap:  # The gradient of w * log p * A, and the value of w * A.
            gain = (
                ratio.detach().clamp(max=settings.importance_cap) * ratio / ratio.detach() * sample.advantage
            )
        if settings.kl_weight:
            own = logprobs[range(len(sample.tokens)), sample.tokens]
            back = (plain_logprobs(start, sample.prompt, sample.tokens, TEMPERATURE).detach() - own).exp()
            gain = gain - settings.kl_weight * (back - back.log() - 1)
        entropy = torch.distributions.Categorical(logits=logprobs).entropy()
        total -= sample.weight * (gain + settings.entropy_bonus * entropy).mean()
    return total


def make_trainer(folder, settings, precision="float32", device=CPU, temperature=TEMPERATURE, budget=ROOMY):
    config = Config(
        str(folder), precision=precision, learner=settings, selfplay=SelfPlay(temperature=temperature)
    )
    return Trainer(load_to_train(str(folder), precision), config, device, budget)


def gradient_error(folder, settings, precision="float32", device=CPU, sizes=(4, 6), budget=ROOMY, idle=()):
    """The largest relative error of any tensor's gradient, and of the loss, over batches of these sizes.

    The samples whose numbers are in `idle` have no advantage.
    """
    if settings.lora_rank:
        reference = adapted(folder, seed=0, rank=settings.lora_rank)
    else:
        reference = perturbed(folder, seed=0) if settings.kl_weight else plain_model(folder)
    samples = make_samples(reference)[: sum(sizes)]
    for number in idle:
        samples[number].advantage = 0.0
    expected = naive_loss(reference, plain_model(folder), samples, settings)
    expected.backward()
    trainer = make_trainer(folder, settings, precision, device, budget=budget)
    for name, parameter in trained(reference).items():
        master = trainer.state()[name + MASTER]
        value = parameter.detach()
        if isinstance(master, DTensor):
            value = distribute_tensor(value, master.device_mesh, master.placements)
        master.copy_(value)
    trainer.score([1, 2, 3])  # as before every step of a run
    first = trainer.accumulate(Batch("first", samples[: sizes[0]]), Update())
    second = trainer.accumulate(Batch("second", samples[sizes[0] :], last=True), Update())
    errors = [abs((first.loss + second.loss) / expected.item() - 1)]
    pairs = zip(trained(trainer.model).values(), trained(reference).values(), strict=True)
    for ours, theirs in pairs:
        assert ours.dtype == ours.grad.dtype == torch.float32
        errors.append(float((whole(ours.grad).cpu() - theirs.grad).norm() / theirs.grad.norm()))
    return max(errors)
