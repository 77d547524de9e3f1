"""Reads a config from TOML, with errors that name the key, and writes one with its docs as comments."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo, fields

from engine.config import Config, SamplerSettings
from engine.errors import AzrError
from engine.support.files import read_text

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
PATTERNS = Path(__file__).parent / "selfplay/patterns.toml"


def load(source: str, overrides: Sequence[str] = ()) -> Config:
    """`source` is a TOML file or a preset's name; each override is `KEY=VALUE`."""
    path = Path(source) if Path(source).is_file() else PRESETS.get(source)
    if path is None:
        raise AzrError(f"{source} is neither a file nor a preset.{suggest(source, list(PRESETS))}")
    try:
        given = dict(_flatten(tomllib.loads(read_text(path))))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise AzrError(f"{source} is not valid TOML: {error}") from None
    return build(given, overrides)


def build(given: dict[str, object], overrides: Sequence[str] = ()) -> Config:
    """From values by dotted key."""
    document = _checked_tables(given | dict(map(_override, overrides)))
    if "model" not in document:
        raise AzrError('The config lacks the key model. Add a line like model = "Qwen/Qwen2.5-Coder-7B".')
    config = msgspec.convert(document, Config)
    _check_together(config)
    return config


def values(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key, as JSON has it."""
    return {key: json.loads(json.dumps(reduce(getattr, key.split("."), config))) for key in _keys()}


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
    if name == "patterns":
        return read_text(PATTERNS)
    if name not in PRESETS:
        raise AzrError(f"There is no preset {name}.{suggest(name, list(PRESETS))}")
    heading = PRESETS[name].read_text(encoding="utf-8").partition("\n")[0]
    return f"{heading}\n\n{render(load(str(PRESETS[name])))}"


def suggest(word: str, choices: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]}?" if close else f" Choose from: {', '.join(choices)}."


@cache
def _keys() -> dict[str, FieldInfo]:
    keys: dict[str, FieldInfo] = {}
    for field in fields(Config):
        if isinstance(field.default, msgspec.Struct):
            keys |= {f"{field.name}.{inner.name}": inner for inner in fields(field.default)}
        else:
            keys[field.name] = field
    return keys


def _doc(field: FieldInfo) -> str:
    return str(next(meta.description for meta in get_args(field.type)[1:] if meta.description))


def _flatten(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", item) for inner, item in value.items())
        else:
            yield name, value


def _override(text: str) -> tuple[str, object]:
    key, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise AzrError(f"--set takes KEY=VALUE, such as steps=10, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value  # a string needs no quotes on the command line


def _checked_tables(given: dict[str, object]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in given.items():
        table, _, name = key.rpartition(".")
        if key not in _keys():
            elsewhere = [known for known in _keys() if known.rpartition(".")[2] == name]
            close = elsewhere or difflib.get_close_matches(key, _keys(), n=1)
            fix = f"Did you mean {' or '.join(close)}?" if close else "`azr init paper` lists every key."
            raise AzrError(f"Unknown config key {key}. {fix}")
        field = _keys()[key]
        try:
            msgspec.convert(value, field.type)
        except msgspec.ValidationError as error:
            fix = _fix(value, get_args(field.type)[0]) or f" {error}."
            raise AzrError(f"Bad value {value!r} for {key}.{fix} ({_doc(field)})") from None
        (document.setdefault(table, {}) if table else document)[name] = value
    return document


def _fix(value: object, wanted: object) -> str | None:
    if get_origin(wanted) is Literal:
        return suggest(str(value), get_args(wanted))
    if isinstance(value, str) and wanted == tuple[str, ...]:
        entries = re.findall(r"[^][,\s]+", value)
        return f" Did you mean {json.dumps(entries)}?"
    if isinstance(value, str) and re.fullmatch(r"\.\d+", value):
        return f" Did you mean 0{value}?"
    return None


def _check_together(config: Config) -> None:
    play = config.selfplay
    sampler = config.sampler
    if play.solver_samples > play.probes:
        raise AzrError(f"selfplay.solver_samples can be at most selfplay.probes, which is {play.probes}.")
    for name in ("urls", "python", "flags", "servers", "tensor_parallel", "sync"):
        if getattr(sampler, name) != getattr(SamplerSettings(), name) and sampler.backend != "sglang":
            raise AzrError(f'sampler.{name} is for SGLang. Set sampler.backend = "sglang", or remove it.')
    if play.baseline == "task" and play.solver_samples < 2:
        raise AzrError(
            'selfplay.baseline = "task" compares a task\'s samples. Raise selfplay.solver_samples.'
        )
    if not play.propose and not play.seed_file:
        raise AzrError("With selfplay.propose off, the tasks must come from selfplay.seed_file. Set it.")
    if config.learner.lora_rank and sampler.sync == "broadcast":
        raise AzrError("SGLang reads adapters from files. With learner.lora_rank, remove sampler.sync.")
    if config.learner.launcher and not config.learner.ranks:
        raise AzrError("Set learner.ranks to the number of ranks that learner.launcher starts.")
    if sampler.backend == "sglang" and 6 * sampler.patience_seconds > config.stall_seconds:
        raise AzrError(
            "The run would stop before a hung server is replaced. "
            "Make stall_seconds at least 6 times sampler.patience_seconds."
        )
    for url in sampler.urls:
        if "@" in url:
            raise AzrError("sampler.urls holds a password, which would be stored. Set AZR_SGLANG_API_KEY.")
        if not url.startswith(("http://", "https://")):
            raise AzrError(f"Bad value {url!r} in sampler.urls. Did you mean http://{url}?")
    for key, entries in (("selfplay.kinds", play.kinds), ("sampler.urls", sampler.urls)):
        if len(set(entries)) < len(entries):
            raise AzrError(f"{key} lists an entry twice. Remove one.")
