"""The think and answer tags of a reply. They are the format that is trained, so they must be right."""

import re

_THOUGHT_THEN_ANSWER = re.compile(r"</think>\s*+(?=<answer>)")
# A base model may not stop, and go on to invent the next turn.
_NEXT_REPLY = re.compile(r"^Assistant:|\bAssistant:\s*+<think>", re.MULTILINE)
_NEXT_QUESTION = re.compile(r"(?:^|</answer>)[ \t]*+User:", re.MULTILINE)


def own_turn(response: str) -> str:
    """The response, less any turns that it invents after its own."""
    if "Assistant:" in response:  # The pattern alone takes a hundred times as long to find nothing.
        response = _NEXT_REPLY.split(response, maxsplit=1)[0]
    thought_end = max(0, response.find("</think>"))
    answer_end = response.find("</answer>", thought_end)
    question = _NEXT_QUESTION.search(response, answer_end) if answer_end >= 0 else None
    return response[: question.end()].removesuffix("User:") if question else response


def tagged_answer(response: str) -> str | None:
    """What lies in the last answer tags. Some pair of them must directly follow the thinking."""
    response = own_turn(response)
    thought = _THOUGHT_THEN_ANSWER.search(response)
    if not thought or "</answer>" not in response[thought.end() :]:
        return None
    before, _, rest = response[thought.end() :].rpartition("<answer>")
    if before and _only_mentions_tag(before, rest):
        return untagged_answer(before)
    return untagged_answer(response)


def untagged_answer(response: str) -> str:
    """What follows the last opening tag, or else the thinking, or else all of the response."""
    marker = "<answer>" if "<answer>" in response else "</think>"
    return response.rpartition(marker)[2].partition("</answer>")[0]


def _only_mentions_tag(before: str, rest: str) -> bool:
    """Whether the opening tag between these two is a word in a sentence, and opens no answer."""
    content, closing, _ = rest.partition("</answer>")
    if closing:
        return content.strip() in ("", "and", "...")
    starts_a_line = not before.rpartition("\n")[2].strip()
    return not starts_a_line and "```" not in content
