from pathlib import Path

import pytest

from engine.config_file import PRESETS, load, render, render_preset
from engine.errors import AzrError


@pytest.mark.parametrize("preset", PRESETS)
def test_init_prints_a_config_that_loads_as_its_preset(azr, tmp_path, preset):
    (tmp_path / "mine.toml").write_text(azr("init", preset).stdout)
    assert load(str(tmp_path / "mine.toml")) == load(preset)


def test_the_root_config_is_the_quickstart():
    assert (Path(__file__).parents[1] / "config.toml").read_text() == render_preset("quickstart")


def test_overrides_take_toml_values_or_bare_strings(tmp_path):
    config = load("paper", ['model=é/"x"', "learner.betas = [0, 0.5]", "rewards.repeated=-1", "steps=3"])
    assert (config.model, config.learner.betas, config.rewards.repeated, config.steps) == (
        'é/"x"',
        (0, 0.5),
        -1,
        3,
    )
    (tmp_path / "resolved.toml").write_text(render(config), encoding="utf-8")
    assert load(str(tmp_path / "resolved.toml")) == config


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = render_preset("quickstart").rstrip().replace("\n", "\r\n")
    (tmp_path / "windows.toml").write_bytes(text.encode("utf-8-sig"))
    assert load(str(tmp_path / "windows.toml")) == load("quickstart")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("setps = 3", "Unknown config key setps. Did you mean steps?"),
        ("batch_size = 3", "Did you mean selfplay.batch_size?"),
        ("[learner]\nmax_lag = 3", "Unknown config key learner.max_lag. Did you mean max_lag?"),
        ("[lerner]\nranks = 3", "Did you mean learner.ranks?"),
        ("[sampler]\nbackend = 'slgang'", "for sampler.backend. Did you mean sglang?"),
        ("[sampler]\nbackend = 'vllm'", "Choose from: auto, builtin, sglang"),
        ("max_lag = -1", "for max_lag. Expected `int` >= 0"),
        ("steps = '3'", "for steps. Expected `int`, got `str`"),
        ("[learner]\nlearning_rate = nan", "for learner.learning_rate"),
        ("[selfplay]\nsignatures = ['x', 'def f(x)']", "'def f(x)' in selfplay.signatures"),
        ("[selfplay]\nkeep = 'learnable'\nprobes = 1", "Raise selfplay.probes"),
        ("[selfplay]\nsolver_samples = 9", "at most selfplay.probes, which is 8"),
        ("[sampler]\nbackend = 'builtin'\nurls = ['http://127.0.0.1:1']", 'Set sampler.backend = "sglang"'),
        ("[sampler]\nbackend = 'sglang'\nurls = ['localhost:1']", "Did you mean http://localhost:1?"),
        ("[sampler]\nurls = ['http://localhost:port']", "must be like http://HOST:PORT"),
        ("placement = 'turns'\n[learner]\nlauncher = ['torchrun']\nranks = 2", "Remove learner.launcher"),
        ("[selfplay]\nkinds = 'deduction, abduction'", 'Did you mean ["deduction", "abduction"]?'),
        ("steps = ", "line 2"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(f"model = 'm'\n{text}\n")
    with pytest.raises(AzrError) as caught:
        load(str(tmp_path / "bad.toml"))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "quikstart"], "Did you mean quickstart?"),
        (["train", "quickstart", "--set", "steps"], "KEY=VALUE"),
        (["train", "quickstart", "--set", "selfplay.kinds=['deducton']"], "Did you mean deduction?"),
        (["train", "quickstart", "--set", "selfplay.kinds=['induction']"], "takes its programs from"),
        (["train", "quickstart", "--set", "learner.clip=.1"], "Did you mean 0.1?"),
        (["train", "quickstart", "--set", "model=."], "has no config.json"),
        (["init", "papers"], "Did you mean paper?"),
        (["inspect", "."], "not a run directory"),
    ],
)
def test_a_bad_command_gets_one_line_and_leaves_nothing(azr, tmp_path, arguments, message):
    result = azr(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not any(tmp_path.iterdir())
