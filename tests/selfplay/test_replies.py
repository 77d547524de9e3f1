"""The layouts of a reply that are read, and the frame that asks for one."""

from random import Random

import pytest

import azr
from engine.config import SelfPlay
from engine.selfplay.kinds import KINDS
from tests.scripted import EMPTY, tagged, triplet

VALUE = "[6, 'X']"
ARGUMENTS = "3, 'x'"
PROGRAM = "def f(a, b):\n    return [a * 2, b.upper()]"
LAYOUTS = [
    "{value}",
    "```{label}\n{value}\n```",
    "```{Label}\r\n{value}\r\n```",
    "```{label}{value}```",
    "````{label}\n{value}\n````",
    "```{label}\n{value}",
    "1. So:\n   ```{label}\n   {value}\n   ```\nIt's done.",
    "```{label}\n0\n```\nNo, that's wrong.\n```{label}\n{value}\n```",
    "```{label}\n{value}\n```\n```python\nprint(f(1))\n```",
    "```\n{value}\n```",
    "```text\n{value}\n```",
    "```{value}```",
    "`{value}`",
    "**{value}**",
    "# {Label}: {value}",
    "```python\nf(1)\n# {Label}: {value}\n```",
    "<{label}>{value}</{label}>",
    "<{Label}>\n{value}",
    "{label}({value})",
    "{Label}: {value}",
    "**{Label}:** `{value}`",
    "The {label} is {value}.",
    "So the {label} is:\n{value}",
    "The {label} is `{value}`. That follows from the trace.",
    "The {label} is:\n```python\n{value}\n```",
    "The answer is {value}",
    "```python\n{value}\n```\nThe {label} is a list.",
    "The {label} is as follows:\n```\n{value}\n```",
    "The {label} of `f` is `{value}`, which is 0 or 1.",
    "```{label}\n{Label}: {value}\n```",
    "\\[ \\boxed{{{value}}} \\]",
]
HEDGES = [
    "The {label} is 0 or {value}.",
    "The {label} is {value}\nor 0",
    "The {label} is 0, or the {label} is {value}",
    "```{label}\n0\n```\nor\n```{label}\n{value}\n```",
    "<{label}>0</{label}> or <{label}>{value}</{label}>",
    "`{value}` or `0`",
    "The {label} is {value}. It could also be 0.",
    "The {label} is {value}\n0",
    "```{label}\n{value}\n```\nor possibly 0",
    "```\n0\n```\nor it could be\n```\n{value}\n```",
]


def read(kind, role, response):
    return getattr(KINDS[kind], role)["reasoning"].read(response, SelfPlay(induction_inputs=2))


@pytest.mark.parametrize(
    ("kind", "label", "value"), [("deduction", "output", VALUE), ("abduction", "input", ARGUMENTS)]
)
def test_each_plain_layout_is_read_and_no_hedge_is(kind, label, value):
    for layout in LAYOUTS + HEDGES:
        answer = layout.format(label=label, Label=label.title(), value=value)
        assert (read(kind, "solve", tagged(answer)) == value) == (layout in LAYOUTS), layout


@pytest.mark.parametrize("text", ["'the output is 5.'", "'# Output: 1'", "'```'", "'**a**'", "'output(1)'"])
def test_a_string_is_not_taken_for_a_layout(text):
    for layout in ("{}", "```output\n{}\n```", "```python\n{}\n```", "<output>{}</output>"):
        assert read("deduction", "solve", tagged(layout.format(text))) == text, layout


def test_a_call_around_an_answer_is_dropped():
    assert read("deduction", "solve", tagged(f"```python\nassert f({ARGUMENTS}) == {VALUE}\n```")) == VALUE
    assert read("abduction", "solve", tagged(f"```input\nf({ARGUMENTS})\n```")) == ARGUMENTS


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("</think><answer>1</answer> I put it in <answer> tags.", "1"),
        ("</think><answer>1</answer>\nNo.\n<answer>2", "2"),
        ("</think><answer>1</answer> User: Use <answer>2</answer>", "1"),
        ("Like </think><answer>1</answer>, so: </think> <answer>2</answer>", "2"),
        ("User: wants one.</think><answer>1</answer>", "1"),
        ("</think><answer>1</answer> I used <answer> </answer> tags.", "1"),
        ("No idea.\nAssistant: <think></think><answer>1</answer>", None),
    ],
)
def test_which_answer_tags_count(response, answer):
    assert read("deduction", "solve", response) == answer


def test_a_solvers_program_is_the_block_that_defines_f_and_is_never_renamed():
    example = "```python\nprint(f(1, 'a'))\n```"
    assert read("induction", "solve", tagged(f"```Python {PROGRAM}```\nTry:\n{example}")) == PROGRAM
    assert read("induction", "solve", tagged("```\ndef g(x): return x\n```")) == "def g(x): return x"


@pytest.mark.parametrize(
    "answer",
    [
        f"```python\n{PROGRAM}\n```input\n{ARGUMENTS}\n```",
        f"```input\n{ARGUMENTS}\n``````py\n{PROGRAM}```",
        f"```python\n{PROGRAM}\n# Input: {ARGUMENTS}\n```",
        f"```python\n{PROGRAM}\n```\n# Input: {ARGUMENTS}\n# Output: 0",
        f"```python\n# Input: a number and a text\n{PROGRAM}\n```\n# Input: {ARGUMENTS}\nA stack or a queue?",
        "```\ndef go(a, b): return [a + len('go('), b.upper()]\n```input 3, 'x'```",
        f"```python\n{PROGRAM}\n```\n<input>{ARGUMENTS}</input>",
        f"```python\n{PROGRAM}\n```\n```python\nf({ARGUMENTS})\n```",
        "```\ndef up(b): return b.upper()\ndef go(a, b): return [a * 2, up(b)]\n```\nInput: go(3, 'x')",
        "```python\ndef go(a, b): return [6, 'X'] if a == 0 else go(a - 1, b)\n```\n```input\n3, 'x'\n```",
        "```\ndef go(a, b):\n    f = [go]\n    return f[0](0, b) if a else [6, 'X']\n```\nInput: 3, 'x'",
    ],
)
def test_layouts_of_a_proposal(answer):
    [result] = azr.check([{"kind": "abduction", "proposal": tagged(answer), "response": tagged(ARGUMENTS)}])
    assert (result.output, result.correct) == (VALUE, True)


@pytest.mark.parametrize(
    "answer",
    [
        "```input 1``` ```input 2``` ```message It's 1 or 2.```",
        "# Input: 1\n# Input: 2\n# Message: It's 1 or 2.",
        "<input>0</input><input>1</input><input>2</input><message>It's 1 or 2.</message>",
    ],
)
def test_layouts_of_an_induction_proposal(answer):
    task = read("induction", "propose", tagged(answer))
    assert (task.inputs, task.message) == (("1", "2"), "It's 1 or 2.")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"proposal": ""}, "needs the field `kind`"),
        ({"kind": "induction", "proposal": ""}, "needs the `program`"),
        ({"kind": "deduction", "proposal": "", "input": "1"}, "not both"),
        ({"kind": "deduction", "proposal": "", "answer": "1", "response": ""}, "not both"),
    ],
)
def test_check_refuses_a_line_that_is_ambiguous(line, message):
    with pytest.raises(azr.AzrError, match=message):
        azr.check([line])


@pytest.mark.parametrize(("need_tags", "rate"), [(True, 1 / 4), (False, 3 / 4)])
async def test_tags_decide_a_probes_reward_and_perhaps_not_a_tasks_difficulty(script, need_tags, rate):
    replies = [tagged("2"), "<answer>2</answer>", "So:\n```output\n2\n```", "<answer>3</answer>"]
    game, _ = script([triplet("x + 1", 1)], replies, probes=4, probes_need_tags=need_tags)
    episode = await game.play(KINDS["deduction"], EMPTY, 0, Random(0))
    assert episode.success_rate() == rate
    assert [probe.correct for probe in episode.solutions] == [True, None, None, None]


def prompts(model, **settings):
    overrides = {f"selfplay.{key}": value for key, value in settings.items()}
    return [prompt.text for prompt in azr.prompts("paper", {"model": str(model), **overrides})]


@pytest.mark.parametrize("chat", [False, True])
def test_the_frame_shows_a_layout_that_is_read(tiny, chat):
    for prompt in prompts(tiny, chat=chat):
        example = prompt[prompt.index("<think>") :].partition("</answer>")
        assert read("deduction", "solve", "".join(example[:2])) is not None
        assert prompt.endswith("<think>")
        assert ("Assistant:" in prompt) != chat


def test_a_user_replaces_the_frame(tiny, tmp_path):
    (tmp_path / "frame.jinja").write_text("Q: {{ question }}\nA: <think>\n")
    (tmp_path / "deduction.solve.jinja").write_text("Mine?")
    assert prompts(tiny, prompts=tmp_path, chat=False)[1] == "Q: Mine?\nA: <think>"
    (tmp_path / "frame.jinja").write_text("Think.")
    with pytest.raises(azr.AzrError, match="leaves out the question"):
        prompts(tiny, prompts=tmp_path)
