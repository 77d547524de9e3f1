"""Finds and fingerprints the files that shape a run: the user's own, and the model's."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from engine.config import Config
from engine.model.files import CONFIG, WEIGHT_PARTS
from engine.selfplay.user_sources import sources_of
from engine.store.inputs import InputFile, RunInputs
from engine.support.files import read_text

_LARGEST_KEPT = 16 << 20  # bytes of one of the user's files
_MODEL_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja")
_HOW_IT_WAS_SAVED = ("_name_or_path", "transformers_version")
# Weights are compared by samples, which cover all of a small file. Training changes nearly every byte.
_SAMPLES = 1024
_SAMPLE_BYTES = 1 << 16


def gather_inputs(config: Config, model: Path) -> RunInputs:
    return RunInputs(model, dict(_users_files(config)) | dict(_model_files(model)))


def _users_files(config: Config) -> Iterator[tuple[str, InputFile]]:
    play = config.selfplay
    if play.prompts:
        for file in sorted(Path(play.prompts).expanduser().glob("*.jinja")):
            yield f"prompts/{file.name}", _text_file(str(file), read_text(file))
    for number, name in enumerate(play.seed_files, 1):
        yield f"seeds/{number}.jsonl", _text_file(name, read_text(Path(name)))
    plugins = [entry for entry in (*play.kinds, config.rewards.custom) if entry and ":" in entry]
    for module, source in sources_of(plugins).items():
        yield f"code/{module}.py", _text_file(source.file, source.text)


def _text_file(origin: str, text: str) -> InputFile:
    content = text.encode()
    return InputFile(
        origin, xxhash.xxh3_128_hexdigest(content), content if len(content) <= _LARGEST_KEPT else None
    )


def _model_files(model: Path) -> Iterator[tuple[str, InputFile]]:
    for file in (model / name for name in _MODEL_FILES):
        if file.exists():
            yield f"model/{file.name}", InputFile(str(file), xxhash.xxh3_128_hexdigest(file.read_bytes()))
    content = (model / CONFIG).read_bytes()
    settings = {key: value for key, value in json.loads(content).items() if key not in _HOW_IT_WAS_SAVED}
    digest = xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())
    yield f"model/{CONFIG}", InputFile(str(model / CONFIG), digest, content)
    yield "model/weights", InputFile(str(model / WEIGHT_PARTS), _weights_digest(model))


def _weights_digest(model: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(model.glob(WEIGHT_PARTS)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
