"""The child that answers the questions of `engine.model.survey`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import msgspec
import transformers
from msgspec.structs import replace

from engine.errors import AzrError
from engine.model.files import TensorIndex
from engine.model.shape import Shape
from engine.model.survey import ChatTurn, ShapeQuestion, SurveyAnswer, TurnQuestion
lazy from engine.model.activations import measure_activations
lazy from engine.model.loading import load_skeleton
lazy from engine.model.structure import shape_of

_QUESTION = "@@question@@"
_REPLY = "@@reply@@"


def main() -> None:
    folder = Path(sys.argv[1])
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=ShapeQuestion | TurnQuestion)
    with redirect_stdout(sys.stderr):
        try:
            if isinstance(question, ShapeQuestion):
                answer = SurveyAnswer(shape=_shape(folder, question.index))
            else:
                answer = SurveyAnswer(turn=_turn(folder))
        except AzrError as refusal:
            answer = SurveyAnswer(refusal=str(refusal))
        except Exception as error:  # A model's files can make transformers fail in any way.
            cause = " ".join(str(error).split()).rstrip(".")
            answer = SurveyAnswer(refusal=f"transformers fails on it with {type(error).__name__}: {cause}.")
    sys.stdout.buffer.write(msgspec.json.encode(answer))


def _shape(folder: Path, index: TensorIndex) -> Shape:
    model = load_skeleton(folder, index)
    shape = shape_of(model)
    return shape if shape.packed else replace(shape, activations=measure_activations(model))


def _turn(folder: Path) -> ChatTurn | None:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if not tokenizer.chat_template:
        return None

    def render(messages: list[dict[str, str]], reply_follows: bool) -> str:
        return str(
            tokenizer.apply_chat_template(
                messages, add_generation_prompt=reply_follows, tokenize=False, enable_thinking=True
            )
        )

    question = {"role": "user", "content": _QUESTION}
    reply = {"role": "assistant", "content": _REPLY}
    head, found, tail = render([question], reply_follows=True).partition(_QUESTION)
    if not found or _QUESTION in tail:
        raise AzrError("it does not put the user's text in just once.")
    _, _, after_reply = render([question, reply], reply_follows=False).partition(_REPLY)
    return ChatTurn(head, tail, after_reply)


if __name__ == "__main__":
    main()
