"""`import azr`, from a script, a thread and a notebook."""

import json
import subprocess
import sys
import textwrap

import pytest

from azr import AzrError, Reason, check, open_run, prompts
from tests.runs import assert_whole


def run_script(source, *arguments, cwd):
    command = [
        sys.executable,
        "-W",
        "error::RuntimeWarning",
        "-c",
        textwrap.dedent(source),
        *map(str, arguments),
    ]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_thread_trains_and_then_a_notebook_whose_ctrl_c_checkpoints(lottery, tmp_path):
    script = """
        import asyncio, gc, logging, os, signal, sys, threading, time
        import azr

        def state():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            return handlers, gc.get_threshold(), gc.get_freeze_count(), logging.root.handlers[:]

        def after_a_step(action):
            def watch():
                while len(rewarded) < 100:
                    time.sleep(0.01)
                assert state() == before
                action()
            rewarded.clear()
            threading.Thread(target=watch, daemon=True).start()

        def reward(kind, role, episode, rollout, reward):
            rewarded.append(reward)
            return reward

        rewarded, stop, before = [], threading.Event(), state()
        settings = {"steps": 9999, "rewards": {"custom": reward}, "checkpoint.every": 9999}
        thread = threading.Thread(target=lambda: azr.train(sys.argv[1], "run", settings, stop=stop))
        after_a_step(stop.set)
        thread.start()
        thread.join()
        run = azr.open_run("run")
        [first] = run.checkpoints()

        async def cell():
            azr.train(run)

        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGUSR1, print)  # so that the loop holds the wakeup descriptor
        after_a_step(lambda: os.kill(os.getpid(), signal.SIGINT))
        try:
            loop.run_until_complete(cell())
        except KeyboardInterrupt:
            assert run.checkpoints() == [first, len(run.steps())] and state() == before
            assert "torch" not in sys.modules
            print("interrupted")
    """
    result = run_script(script, lottery, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "interrupted\n", "")
    assert_whole(tmp_path / "run", len(open_run(tmp_path / "run").steps()))


def test_checking_gives_typed_results():
    double = "def f(x): return 2 * x"
    single, many, invalid = check(
        [
            {"kind": "abduction", "program": double, "input": "2", "answer": "2.0"},
            {"kind": "induction", "program": double, "inputs": ["1", "2"], "answer": "def f(x): return x"},
            {"kind": "deduction", "program": "import os\ndef f(x): return x", "inputs": ["1"]},
        ]
    )
    assert (single.valid, single.output, single.correct) == (True, "4", True)
    assert (many.outputs, many.correct) == (("2", "4"), False)
    assert (invalid.valid, invalid.reason) == (False, Reason.FORBIDDEN)
    with pytest.raises(AzrError, match=r"Task 2: Expected `str \| null`, got `int`"):
        check([{"kind": "deduction", "program": double, "input": n} for n in ("1", 1)])


def test_prompts_are_printed_with_their_chat_template(azr, tiny):
    settings = {"model": tiny, "selfplay": {"chat": None}}
    made = prompts("paper", settings)
    assert [(prompt.kind, prompt.role) for prompt in made[:2]] == [
        ("deduction", "propose"),
        ("deduction", "solve"),
    ]
    assert len(made) == 6
    for prompt in made:
        assert prompt.text.startswith("<|turn|>user\n")
        assert prompt.text.endswith("<|end|>\n<|turn|>assistant\n<think>")
    options = [f"--set=model={tiny}", "--set=selfplay.chat=true"]
    assert made[3].text in azr("prompts", "paper", *options).stdout
    assert (
        json.loads(azr("prompts", "paper", *options, "--json").stdout.splitlines()[3])["text"] == made[3].text
    )
