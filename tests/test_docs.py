"""Runs the examples in the README and in docs/, from a wheel that is installed outside the checkout.

A tiny model takes the place of the quickstart's, and runs are cut short.
"""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec
import pytest

import azr
from engine import config_file
from tests.runs import sets
from tests.tiny import make_model

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
LANGUAGES = ("sh", "python", "toml", "console")
# Their examples train runs of their own, which takes minutes.
SLOW_PAGES = ("configuration.md", "evaluation.md", "monitoring.md", "plugins.md", "precision.md", "runs.md")
# The commands that are not run here, and why.
NOT_RUN = {
    r"make train ARGS=.*sglang": "tests/runtime trains on SGLang with these settings",
    r"make (test|test-sglang|install-sglang)\b|source |pip install": "it installs or runs these tests",
    r"make install-gpu|azr (doctor|train) paper": "it needs GPUs",
    r".*docker ": "it needs Docker",
    r".*Qwen/": "it needs a large model",
}
# Later settings win, so these go at the end of a command.
SHORTER = {
    "azr train runs/config": "--set steps=3 --set metrics.port=0",
    "azr train": " ".join(
        sets("steps=2 selfplay.seed_rounds=0 selfplay.batch_size=2 metrics.port=0 evaluation.limit=3")
    ),
    "azr eval runs/": "--set evaluation.max_tokens=4 --limit 3",
    "azr plan": "--set selfplay.batch_size=4",
}
DATA = {
    "cruxeval.jsonl": {"id": "a", "code": "f = abs", "input": "-1", "output": "1"},
    "answers.jsonl": {"id": "a", "answer": "1"},
    "aime24.jsonl": {"id": 1, "problem": "What is 1 + 1?", "answer": "2"},
}


def examples(page, language):
    blocks = re.findall(r"^(`{3,})(\w*)\n(.*?)^\1$", PAGES[page], re.DOTALL | re.MULTILINE)
    return [body for _, label, body in blocks if label == language]


def commands(page):
    for block in examples(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            command = re.sub(r"\s+# .*", "", line)
            if not any(re.match(pattern, command) for pattern in NOT_RUN):
                yield "azr train config.toml" if command == "make train" else command


def pages_with_examples():
    return [
        pytest.param(page, marks=[pytest.mark.soak] if page in SLOW_PAGES else [])
        for page in PAGES
        if any(examples(page, language) for language in LANGUAGES)
    ]


def shortened(command):
    suffix = next((options for start, options in SHORTER.items() if command.startswith(start)), "")
    return f"{command} {suffix}"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Runs a command in a folder that has the data that examples name, and the quickstart's run."""
    folder = tmp_path_factory.mktemp("docs")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    options = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *options, f"--wheel-dir={folder}", ROOT], check=True)
    subprocess.run([*pip, "install", *options, f"--target={folder}/site", *folder.glob("*.whl")], check=True)
    search_path = os.pathsep.join(
        [f"{folder}/site/bin", str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    env = os.environ | {"PYTHONPATH": f"{folder}/site", "PATH": search_path}

    def run(command):
        result = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        return result.stdout

    for package in ("azr", "engine", "sandbox"):
        assert run(f"python -c 'import {package}; print({package}.__file__)'").startswith(f"{folder}/site/")
    # A model's id is taken for a folder, where there is one.
    make_model(folder / config_file.load("quickstart").model, num_hidden_layers=1, hidden_size=32)
    (folder / "config.toml").write_text((ROOT / "config.toml").read_text())
    for name, row in DATA.items():
        (folder / name).write_text(json.dumps(row))
    first, *_ = commands("README.md")
    run(shortened(first))
    run.folder = folder
    return run


@pytest.mark.parametrize("page", pages_with_examples())
def test_the_examples_run(shell, page):
    subprocess.run(["rm", "-rf", shell.folder / "stack"], check=True)  # Two pages write it.
    script = []
    for block in examples(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (shell.folder / named[1]).write_text(block)
        elif block.startswith("async with"):
            script.append(
                f"import sandbox, trio\nasync def main():\n{textwrap.indent(block, ' ')}trio.run(main)"
            )
        else:
            script.append(block)
    for command in commands(page):
        shell(shortened(command))
    if script:
        (shell.folder / "example.py").write_text("\n".join(script))
        shell("python example.py")
    for block in examples(page, "console"):
        typed = re.findall(r"^\$ (.*)\n", block, re.MULTILINE)
        assert "".join(map(shell, typed)) == re.sub(r"(?m)^\$ .*\n", "", block)
    for block in examples(page, "toml"):
        model = config_file.load("quickstart").model
        (shell.folder / "example.toml").write_text(f'model = "{model}"\n{block}')
        limits = "selfplay.max_prompt_tokens=2000 selfplay.max_response_tokens=4 evaluation.max_tokens=4"
        shell(shortened(f"azr train example.toml {' '.join(sets(limits))}"))


def test_each_experiment_is_a_valid_config():
    table = PAGES["experiments.md"].partition("## ")[0]
    rows = [re.findall(r"`([\w.]+ = [^`]+)`", row) for row in table.splitlines()]
    assert len(list(filter(None, rows))) > 15
    for settings in filter(None, rows):
        assert config_file.load("paper", settings)


def test_the_docs_name_all_that_the_package_has_and_every_field_that_a_plug_in_sees():
    text = PAGES["api.md"] + PAGES["plugins.md"] + PAGES["runs.md"]
    records = (azr.Episode, azr.Proposal, azr.Rollout, azr.Completion, azr.Task, azr.Kind, azr.StepSummary)
    fields = [field.name for record in records for field in msgspec.structs.fields(record)]
    assert [name for name in [*azr.__all__, *fields] if not re.search(rf"[`.]{name}\b", text)] == []


def test_links_between_pages_lead_somewhere():
    for text in PAGES.values():
        for page, anchor in re.findall(r"\]\((?:docs/)?(\w+\.md)#?([\w-]*)\)", text):
            headings = re.findall(r"(?m)^#+ (.*)", PAGES[page])
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]
