"""Rewards that misbehave once a file named `trouble` is in the working directory."""

import time
from pathlib import Path

import trio


def raises(kind, role, episode, rollout, reward):
    if Path("trouble").exists():
        raise ValueError("trouble")
    return reward


def hangs(kind, role, episode, rollout, reward):
    while Path("trouble").exists():
        time.sleep(0.1)
    return reward


async def blocks(*arguments):
    return hangs(*arguments)


async def hangs_in_a_thread(*arguments):
    return await trio.to_thread.run_sync(hangs, *arguments)
