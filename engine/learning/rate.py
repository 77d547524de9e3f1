"""The learning rate of each step."""

import math

from engine.config import Config


def learning_rate(config: Config, step: int) -> float:
    """It rises in equal parts over the warm-up, and then decays toward 0 just past the last step."""
    settings = config.learner
    if step < settings.warmup_steps:
        return settings.learning_rate * (step + 1) / settings.warmup_steps
    elapsed = (step - settings.warmup_steps) / (config.steps - settings.warmup_steps)
    if settings.decay == "linear":
        return settings.learning_rate * (1 - elapsed)
    if settings.decay == "cosine":
        return settings.learning_rate * (1 + math.cos(math.pi * elapsed)) / 2
    return settings.learning_rate
