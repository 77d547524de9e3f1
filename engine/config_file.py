"""Reads a config from TOML, with errors that name the key, and writes one with its docs as comments."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import FieldInfo, fields

from engine.config import Config
from engine.errors import AzrError, suggest
from engine.support.files import read_text

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
PATTERNS = Path(__file__).parent / "selfplay/patterns.toml"
# Values by dotted key or by table, or else texts of the form KEY=VALUE.
Overrides = Mapping[str, object] | Sequence[str]


def load(source: str | Path, overrides: Overrides = ()) -> Config:
    """Reads `source`, which is a TOML file or a preset's name."""
    file = Path(source).expanduser()
    path = file if file.is_file() else PRESETS.get(str(source))
    if path is None:
        raise AzrError(f"{source} is not a file, a run or a preset.{suggest(str(source), PRESETS)}")
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise AzrError(f"{source} is not valid TOML: {error}") from None
    return build(document, overrides)


def build(settings: Mapping[str, object], overrides: Overrides = ()) -> Config:
    """Makes a config from values by dotted key, or by table."""
    document = _checked_tables(by_key(settings) | by_key(overrides))
    if "model" not in document:
        raise AzrError('The config lacks the key model. Add a line like model = "Qwen/Qwen2.5-Coder-7B".')
    config = msgspec.convert(document, Config)
    _check_together(config)
    return config


def by_key(overrides: Overrides) -> dict[str, object]:
    """Values by dotted key, however they were given."""
    if isinstance(overrides, str):
        overrides = [overrides]
    if not isinstance(overrides, Mapping):
        return dict(map(_parse_override, overrides))
    flat: dict[str, object] = {}
    for name, value in overrides.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": _plain(item) for inner, item in value.items()}
        else:
            flat[name] = _plain(value)
    return flat


def values(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key, as JSON has it."""
    settings = by_key(msgspec.json.decode(msgspec.json.encode(config)))
    return {key: settings[key] for key in _keys()}


def defaults() -> dict[str, Any]:
    """Every setting's default, by its dotted key."""
    return values(Config(model=""))


def render(config: Config) -> str:
    """TOML that loads as `config`, with every key and its doc."""
    lines = []
    section = ""
    for key, value in values(config).items():
        table, _, name = key.rpartition(".")
        if table != section:
            section = table
            lines.append(f"\n[{table}]")
        setting = f"# {name} =" if value is None else f"{name} = {json.dumps(value, ensure_ascii=False)}"
        lines.append(f"{setting:<30}  # {_doc(_keys()[key])}")
    return "\n".join(lines) + "\n"


def render_preset(name: str) -> str:
    """What `azr init` prints."""
    if name == "patterns":
        return read_text(PATTERNS)
    if name not in PRESETS:
        raise AzrError(f"There is no preset {name}.{suggest(name, list(PRESETS))}")
    heading = PRESETS[name].read_text(encoding="utf-8").partition("\n")[0]
    return f"{heading}\n\n{render(load(str(PRESETS[name])))}"


@cache
def _keys() -> dict[str, FieldInfo]:
    """Every setting's field, by its dotted key."""
    keys: dict[str, FieldInfo] = {}
    for field in fields(Config):
        if isinstance(field.default, msgspec.Struct):
            keys |= {f"{field.name}.{inner.name}": inner for inner in fields(field.default)}
        else:
            keys[field.name] = field
    return keys


def _doc(field: FieldInfo) -> str:
    return str(next(meta.description for meta in get_args(field.type)[1:] if meta.description))


def _plain(value: object) -> object:
    """The value as a TOML file would hold it: a path as text, and a function as module:NAME."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, FunctionType):
        return f"{value.__module__}:{value.__qualname__}"
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _parse_override(text: str) -> tuple[str, object]:
    key, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise AzrError(f"--set takes KEY=VALUE, such as steps=10, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value  # a string needs no quotes on the command line


def _checked_tables(settings: dict[str, object]) -> dict[str, Any]:
    """The settings nested in their tables. Raises at an unknown key or a bad value."""
    document: dict[str, Any] = {}
    for key, value in settings.items():
        _check_key(key)
        _check_value(key, value)
        table, _, name = key.rpartition(".")
        if table:
            document.setdefault(table, {})[name] = value
        else:
            document[name] = value
    return document


def _check_key(key: str) -> None:
    if key in _keys():
        return
    name = key.rpartition(".")[2]
    in_other_tables = [known for known in _keys() if known.rpartition(".")[2] == name]
    close = in_other_tables or difflib.get_close_matches(key, _keys(), n=1)
    fix = f"Did you mean {' or '.join(close)}?" if close else "`azr init paper` lists every key."
    raise AzrError(f"Unknown config key {key}. {fix}")


def _check_value(key: str, value: object) -> None:
    field = _keys()[key]
    try:
        msgspec.msgpack.encode(msgspec.convert(value, field.type))  # as it is sent to the children
    except (OverflowError, UnicodeEncodeError) as error:
        cause = "It must fit in 64 bits" if isinstance(error, OverflowError) else "It is not UTF-8"
        raise AzrError(f"Bad value {value!r} for {key}. {cause}.") from None
    except msgspec.ValidationError as error:
        fix = _likely_fix(value, get_args(field.type)[0]) or f" {error}."
        raise AzrError(f"Bad value {value!r} for {key}.{fix} ({_doc(field)})") from None


def _likely_fix(value: object, wanted: object) -> str | None:
    if get_origin(wanted) is Literal:
        return suggest(str(value), get_args(wanted))
    if isinstance(value, str) and wanted == tuple[str, ...]:
        entries = re.findall(r"[^][,\s]+", value)
        return f" Did you mean {json.dumps(entries)}?"
    if isinstance(value, str) and re.fullmatch(r"\.\d+", value):
        return f" Did you mean 0{value}?"
    return None


def check_patience(config: Config) -> None:
    """Refuses time limits under which SGLang's servers could not be replaced."""
    if config.sampler.load_seconds + config.sampler.patience_seconds > config.stall_seconds:
        raise AzrError(
            "The run would stop before a hung server is replaced. "
            "Make stall_seconds at least 6 times sampler.patience_seconds."
        )


def check_new_run(config: Config) -> None:
    """Refuses settings under which a new run would not do what it seems to."""
    play = config.selfplay
    rewards = config.rewards
    is_flat = rewards.trivial == rewards.unsolved and not rewards.custom
    if play.probes == 1 and "propose" in play.trained_roles and is_flat:
        raise AzrError(
            f"With selfplay.probes = 1 every valid proposal is solved always or never, and earns "
            f"{rewards.trivial:g}. Raise it, or set selfplay.proposer_weight = 0 to train only the solver."
        )


def _is_parameter_list(text: str) -> bool:
    try:
        compile(f"def f({text}): pass", "<signature>", "exec")
    except SyntaxError, ValueError:
        return False
    return bool(text.strip())


def _check_together(config: Config) -> None:
    """Refuses settings that are each valid, but that rule each other out."""
    play = config.selfplay
    sampler = config.sampler
    if play.solver_samples > play.probes:
        raise AzrError(f"selfplay.solver_samples can be at most selfplay.probes, which is {play.probes}.")
    if sampler.backend == "builtin" and sampler.sglang_keys:
        name = sampler.sglang_keys[0]
        raise AzrError(f'sampler.{name} is for SGLang. Set sampler.backend = "sglang", or remove it.')
    if play.baseline == "task" and play.solver_samples < 2:
        raise AzrError(
            'selfplay.baseline = "task" compares a task\'s samples. Raise selfplay.solver_samples.'
        )
    if play.keep == "learnable" and play.probes < 2:
        raise AzrError(
            'With one probe, selfplay.keep = "learnable" would keep no task. Raise selfplay.probes.'
        )
    for signature in play.signatures:
        if not _is_parameter_list(signature):
            raise AzrError(
                f"Bad value {signature!r} in selfplay.signatures. Give parameters, such as 'a, b'."
            )
    if not play.propose and not play.seed_file:
        raise AzrError("With selfplay.propose off, the tasks must come from selfplay.seed_file. Set it.")
    if config.learner.lora_rank and sampler.sync == "broadcast":
        raise AzrError("SGLang reads adapters from files. With learner.lora_rank, remove sampler.sync.")
    if config.learner.launcher and not config.learner.ranks:
        raise AzrError("Set learner.ranks to the number of ranks that learner.launcher starts.")
    if config.takes_turns and config.learner.launcher:
        raise AzrError('With placement = "turns" azr starts the ranks itself. Remove learner.launcher.')
    if config.takes_turns and sampler.sync == "broadcast":
        raise AzrError(
            'With placement = "turns" weights go by file: NCCL cannot broadcast from a GPU to itself. '
            "Remove sampler.sync."
        )
    if sampler.backend == "sglang":
        check_patience(config)
    for url in sampler.urls:
        if "@" in url:
            raise AzrError("sampler.urls holds a password, which would be stored. Set AZR_SGLANG_API_KEY.")
        if not url.startswith(("http://", "https://")):
            raise AzrError(f"Bad value {url!r} in sampler.urls. Did you mean http://{url}?")
        if not _is_address(url):
            raise AzrError(f"Bad value {url!r} in sampler.urls. It must be like http://HOST:PORT, in ASCII.")
    for key, entries in (("selfplay.kinds", play.kinds), ("sampler.urls", sampler.urls)):
        if len(set(entries)) < len(entries):
            raise AzrError(f"{key} lists an entry twice. Remove one.")


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and parts.netloc.isascii() and " " not in parts.netloc
    except ValueError:  # The port is no number, or a bracket is open.
        return False
