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

from engine.config import Config
from engine.errors import AzrError

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}


def load(source: str, overrides: Sequence[str] = ()) -> Config:
    """`source` is a TOML file or a preset's name; each override is `KEY=VALUE`."""
    path = Path(source) if Path(source).is_file() else PRESETS.get(source)
    if path is None:
        raise AzrError(f"{source} is neither a file nor a preset.{suggest(source, list(PRESETS))}")
    try:
        given = dict(_flatten(tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AzrError(f"{source} is not valid UTF-8 TOML: {error}") from None
    given |= map(_override, overrides)
    if "model" not in given:
        _checked_tables(given)
        raise AzrError(f'{source} lacks the key model. Add a line like model = "Qwen/Qwen2.5-Coder-7B".')
    config = msgspec.convert(_checked_tables(given), Config)
    _check_together(config)
    return config


def render(config: Config) -> str:
    """TOML that loads as `config`, with every key and its doc."""
    lines, section = [], ""
    for key, field in _keys().items():
        table, _, name = key.rpartition(".")
        if table != section:
            section = table
            lines.append(f"\n[{table}]")
        value = reduce(getattr, key.split("."), config)
        setting = f"# {name} =" if value is None else f"{name} = {json.dumps(value, ensure_ascii=False)}"
        lines.append(f"{setting:<30}  # {_doc(field)}")
    return "\n".join(lines) + "\n"


def render_preset(name: str) -> str:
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
    play, sampler = config.selfplay, config.sampler
    if play.solver_samples > play.probes:
        raise AzrError(f"selfplay.solver_samples can be at most selfplay.probes, which is {play.probes}.")
    for name in ("urls", "python", "flags"):
        if getattr(sampler, name) and sampler.backend != "sglang":
            raise AzrError(f'sampler.{name} is for SGLang. Set sampler.backend = "sglang", or remove it.')
    for url in sampler.urls:
        if not url.startswith(("http://", "https://")):
            raise AzrError(f"Bad value {url!r} in sampler.urls. Did you mean http://{url}?")
    for key, values in (("selfplay.kinds", play.kinds), ("sampler.urls", sampler.urls)):
        if len(set(values)) < len(values):
            raise AzrError(f"{key} lists an entry twice. Remove one.")
