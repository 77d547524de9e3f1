"""Gets a model's answers to a suite, or reads ready ones."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import trio

from engine.config import Config, Style
from engine.errors import AzrError
from engine.evaluation.suite import LoadedSuite, Posed, Problem
from engine.messages import Completion, Request
from engine.model.tokenizer import Tokenizer
from engine.selfplay.buffer import rng_for
from engine.selfplay.frame import Frame
from engine.support.concurrency import each
from engine.support.files import read_json_lines

# By problem id. None stands for a response in which there was no answer.
Answers = dict[str, list[str | None]]
_OPEN_SAMPLES = 2048


class AnswerLine(msgspec.Struct, omit_defaults=True):
    """A line of an answers file. `question` is a digest, which ties a saved answer to its question."""

    id: str | int
    answer: str | int | float | msgspec.UnsetType | None = msgspec.UNSET
    suite: str | None = None
    question: str | None = None
    response: str | None = None

    @property
    def text(self) -> str | None:
        return None if self.answer in (None, msgspec.UNSET) else str(self.answer)


def read_answers(path: Path, loaded: LoadedSuite, style: Style) -> Answers:
    """Reads ready answers or responses. Every problem needs one, so that no score is of a part by mistake."""
    answers: Answers = {problem.id: [] for problem in loaded.problems}
    problems = {problem.id: problem for problem in loaded.problems}
    for place, line in read_json_lines(path, AnswerLine):
        if line.suite not in (None, loaded.name):
            continue
        if line.answer is msgspec.UNSET and line.response is None:
            raise AzrError(f"{place}: a line needs the field `answer` or `response`.")
        if problem := problems.get(str(line.id)):
            is_whole = line.answer is msgspec.UNSET
            answers[problem.id].append(
                loaded.read(line.response or "", problem, style) if is_whole else line.text
            )
        elif not loaded.partial:
            example = loaded.problems[0].id
            raise AzrError(f"{place}: {loaded.name} has no problem {line.id}. Its ids are like {example}.")
    if missing := [name for name, found in answers.items() if not found]:
        raise AzrError(
            f"{path} has no answer to {len(missing)} of the {len(answers)} problems, such as {missing[0]}. "
            "Give null for a problem that went unanswered, or pass --limit."
        )
    return answers


@dataclass
class Answerer:
    """Puts a suite's questions to a sampler. `context` is the model's, in tokens."""

    config: Config
    tokenizer: Tokenizer
    context: int
    sample: Callable[[Request], Awaitable[list[Completion]]]

    def __post_init__(self) -> None:
        self._frame = Frame.of(self.config.selfplay)

    async def answer(self, loaded: LoadedSuite, saved: Path | None = None) -> Answers:
        """The model's answers. Each is added to `saved` as it comes, and none there is asked for again."""
        count = self.config.evaluation.samples
        known: dict[tuple[str, str | None], list[str | None]] = defaultdict(list)
        for line in _saved_lines(saved):
            known[str(line.id), line.question].append(line.text)
        limiter = trio.CapacityLimiter(max(1, _OPEN_SAMPLES // count))

        async def ask(problem: Problem) -> list[str | None]:
            posed = self._pose(problem, loaded)
            digest = self._question_digest(problem, loaded)
            answers = known[problem.id, digest]
            if len(answers) < count:
                async with limiter:
                    responses = await self._respond(problem.id, posed, loaded.max_tokens, len(answers), count)
                lines = [
                    AnswerLine(problem.id, posed.read(response), loaded.name, digest, response)
                    for response in responses
                ]
                file.write(msgspec.json.Encoder().encode_lines(lines))
                answers += [line.text for line in lines]
            return answers[:count]

        with (saved or Path(os.devnull)).open("ab", buffering=0) as file:
            answers = await each(ask, loaded.problems)
        return {problem.id: found for problem, found in zip(loaded.problems, answers, strict=True)}

    def digest(self, loaded: LoadedSuite) -> str:
        """The same for two suites only if they have the same problems, and would be asked alike."""
        questions = [(problem.id, self._question_digest(problem, loaded)) for problem in loaded.problems]
        return _digest(repr((loaded.name, self.config.evaluation.sampling, questions)))

    def _question_digest(self, problem: Problem, loaded: LoadedSuite) -> str:
        """What ties a saved answer to its question, its frame and its limit."""
        posed = self._pose(problem, loaded)
        frame = "" if posed.is_script else self._frame.template
        return _digest(f"{frame}{posed.text}{loaded.max_tokens}")

    def _pose(self, problem: Problem, loaded: LoadedSuite) -> Posed:
        """The problem in the style in use."""
        style = self.config.selfplay.style
        if style in problem.posed:
            return problem.posed[style]
        # A base model would go on to invent the next turn.
        stop = ("</answer>",) if self.tokenizer.chat else ("</answer>", "\nUser:")
        return Posed(
            text=problem.question,
            is_script=False,
            stop=stop,
            read=lambda reply: loaded.extract(reply, problem),
        )

    async def _respond(self, name: str, posed: Posed, max_tokens: int, first: int, count: int) -> list[str]:
        """Responses number `first` up to `count`, to the problem of this name."""
        settings = self.config.evaluation
        if posed.is_script:
            prompt: Sequence[int] = await self.tokenizer.encode(posed.text)
        else:
            prompt = await self._frame.encode(self.tokenizer, posed.text)
        room = min(settings.max_tokens or max_tokens, self.context - len(prompt) - 2)
        if room < 1:
            return [""] * (count - first)
        request = Request(
            prompt=prompt,
            n=count - first,
            max_tokens=room,
            temperature=settings.temperature if count > 1 else 0,
            top_p=settings.top_p if count > 1 else 1,
            stop=posed.stop,
            step=-1,  # Publishing waits for these, so they go first.
            seed=rng_for(self.config.seed, "evaluation", name, first).getrandbits(63),
        )
        completions = await self.sample(request)
        return await self.tokenizer.decode_all([completion.tokens for completion in completions])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _saved_lines(path: Path | None) -> Iterator[AnswerLine]:
    if path and path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)  # A kill may have cut the last line short.
        yield from (line for _, line in read_json_lines(path, AnswerLine))
