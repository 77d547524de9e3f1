import tomllib
from pathlib import Path


def test_the_command_prints_the_projects_version(azr):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert azr("--version").stdout.strip() == project["version"]
