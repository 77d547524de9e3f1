"""Finds the config that a user names."""

from pathlib import Path

from engine import config_file
from engine.config import Config
from engine.config_file import Overrides
from engine.errors import AzrError
from engine.store.database import is_run
from engine.store.run import RunLike
from engine.store.run_dir import CONFIG

# A preset's name, a TOML file, or a run.
ConfigSource = RunLike


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """The config of a preset, a file or a run, with the overrides."""
    path = Path(source).expanduser()
    if not _names_a_run(source):
        return config_file.load(source if isinstance(source, str) else path, overrides)
    if not (path / CONFIG).is_file():
        raise AzrError(
            f"The run in {path} never started, and has no {CONFIG}. Repeat the command that made it."
        )
    return config_file.load(path / CONFIG, overrides)


def choose_run_dir(source: ConfigSource, run_dir: RunLike | None) -> Path:
    """The folder that was asked for, or else the run that was named, or else one under `runs/`."""
    if run_dir is not None:
        return Path(run_dir).expanduser()
    if _names_a_run(source):
        return Path(source).expanduser()
    return Path("runs") / Path(source).stem


def _names_a_run(source: ConfigSource) -> bool:
    # A preset's bare name stays the preset, even beside a run of that name. `./NAME` is the run.
    if isinstance(source, str) and source in config_file.PRESETS:
        return False
    return is_run(Path(source).expanduser())
