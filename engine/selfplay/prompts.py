"""The two prompt styles: how a question is put, and how its reply is read."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from engine.config import SelfPlay
from engine.selfplay.replies import last_block
from engine.selfplay.tags import own_turn, tagged_answer, untagged_answer
from engine.selfplay.templates import render

__all__ = ["Form", "last_block", "whole_line"]


class Form[T](Struct, frozen=True):
    """One prompt: a Jinja template, and the reader of its reply, which gives None for a malformed one.

    A kind has a form for each style. In the compact style it is plain text that the model continues until
    one of the `stop` strings. In the reasoning style it is a question to think about and then answer.
    """

    template: str
    reader: Callable[[str, SelfPlay], T | None]
    stop: tuple[str, ...] = ()
    file: str | None = None  # where the template was read from, for messages

    def render(self, settings: SelfPlay, **values: object) -> str:
        """The script to continue, or the question without its frame."""
        return render(self.template, self.file, settings=settings, **values)

    def read(self, response: str, settings: SelfPlay) -> T | None:
        """What the response says, or None if it is malformed."""
        if settings.style == "compact":
            return self.reader(_before_stop(response, self.stop), settings)
        answer = tagged_answer(response)
        return None if answer is None else self.reader(answer, settings)

    def read_despite_tags(self, response: str, settings: SelfPlay) -> T | None:
        """As `read`, but the tags of the reasoning style may be wrong or missing."""
        found = self.read(response, settings)
        if found is None and settings.style == "reasoning":
            return self.reader(untagged_answer(own_turn(response)), settings)
        return found


def whole_line(line: str, _: SelfPlay) -> str | None:
    """A reader that takes the whole reply for the answer."""
    return line.strip() or None


def _before_stop(response: str, stops: Sequence[str]) -> str:
    """The response up to its first stop string, which a sampler's last token may run past."""
    return min((response.partition(stop)[0] for stop in stops), key=len, default=response)
