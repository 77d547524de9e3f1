"""Every suite by name, and its problems from a file or from the hub."""

import importlib.util
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from engine.config import Config
from engine.errors import AzrError, require, suggest
from engine.evaluation.evalplus import HUMANEVAL, MBPP
from engine.evaluation.execution import CRUXEVAL_I, CRUXEVAL_O, LIVECODEBENCH_EXECUTION
from engine.evaluation.livecodebench import LIVECODEBENCH
from engine.evaluation.maths import MATH_SUITES
from engine.evaluation.suite import LoadedSuite, Problem, Suite
from engine.evaluation.tasks import HELD_OUT, TASKS, load_held_out, load_tasks
from engine.support import hub
from engine.support.files import read_json_lines

_CODE = (CRUXEVAL_I, CRUXEVAL_O, LIVECODEBENCH_EXECUTION, HUMANEVAL, MBPP, LIVECODEBENCH)
SUITES = {suite.name: suite for suite in (*_CODE, *MATH_SUITES)}


def load_suites(entries: Sequence[str], config: Config) -> list[LoadedSuite]:
    """Reads each benchmark, and each file of tasks."""
    files = [entry for entry in entries if entry.partition("=")[0] == TASKS]
    loaded = []
    for entry in entries:
        if entry == HELD_OUT:
            loaded.append(load_held_out(config))
        elif entry in files:
            name = f"{TASKS}-{files.index(entry) + 1}" if len(files) > 1 else TASKS
            loaded.append(load_tasks(name, entry.partition("=")[2], config))
        else:
            loaded.append(load_suite(entry, config.evaluation.limit))
    return loaded


def names_tasks(entry: str) -> bool:
    """Whether the suite is asked and graded as self-play's tasks are."""
    return entry == HELD_OUT or entry.partition("=")[0] == TASKS


def load_suite(entry: str, limit: int | None = None) -> LoadedSuite:
    """Reads the benchmark that `entry` names: NAME or NAME=FILE."""
    name, _, file = entry.partition("=")
    if name == HELD_OUT:
        raise AzrError(f"The suite {HELD_OUT} takes no file. For your own, use {TASKS}=FILE.")
    if name not in SUITES:
        raise AzrError(f"There is no suite {name}.{suggest(name, [*SUITES, HELD_OUT, TASKS])}")
    suite = SUITES[name]
    for module in suite.modules:
        package = module.partition(".")[0]
        if not importlib.util.find_spec(package):
            require(package, "eval")
    paths = [Path(file)] if file else _download(suite)
    rows = (row for path in paths for row in _rows(path))
    problems: dict[str, Problem] = {}
    for number, (place, row) in enumerate(islice(rows, limit)):
        try:
            problem = suite.problem(row, number)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
            raise AzrError(f"{place} is not a problem of {name}: {cause}.") from None
        if problems.setdefault(problem.id, problem) is not problem:
            raise AzrError(f"{place} repeats the id {problem.id}.")
    if not problems:
        raise AzrError(f"{file or suite.hub} holds no problem.")
    return LoadedSuite(
        name=name,
        problems=list(problems.values()),
        partial=next(rows, None) is not None,
        max_tokens=suite.max_tokens,
        grade=suite.grade,
        extract=suite.extract,
        modules=suite.modules,
    )


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if path.suffix != ".parquet":
        return read_json_lines(path, dict[str, Any])
    try:
        rows = require("pyarrow.parquet", "eval").read_table(path.expanduser()).to_pylist()
    except (OSError, ValueError) as error:
        raise AzrError(f"Cannot read {path} as Parquet: {type(error).__name__}: {error}") from None
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _download(suite: Suite) -> list[Path]:
    """The suite's files on the hub, by the first of its patterns that matches any."""
    advice = f"Name a file instead: {suite.name}=FILE."
    for choice in suite.files:
        patterns = choice.split("|")
        try:
            folder = hub.download(suite.hub, [pattern.replace("**/", "*") for pattern in patterns], "dataset")
        except hub.DownloadFailed as cause:
            raise AzrError(f"Cannot download {suite.hub}: {cause} {advice}") from None
        if files := sorted(file for pattern in patterns for file in folder.glob(pattern)):
            return files
    raise AzrError(f"{suite.hub} has no file that azr knows. {advice}")
