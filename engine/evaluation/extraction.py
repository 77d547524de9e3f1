"""The part of a benchmark's response in which its answer is looked for."""

from engine.selfplay.tags import own_turn, untagged_answer


def after_thinking(response: str) -> str:
    """What follows the thinking, or all of a response that never ends it."""
    return own_turn(response).rpartition("</think>")[2]


def final_part(response: str) -> str:
    """What lies in the last answer tags after the thinking, or else all that follows it."""
    return untagged_answer(after_thinking(response))
