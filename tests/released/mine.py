import sandbox
from engine.selfplay.kinds.triplet import proposer_forms
from engine.selfplay.prompts import Form, last_block
from engine.selfplay.task import Kind

QUESTION = "{{ task.program }}\n\nWhat is the type of f({{ task.inputs[0] }})? Answer with its name alone."


async def grade(judge, task, answer):
    return answer == type(sandbox.read(task.outputs[0])).__name__


TYPING = Kind(
    name="typing",
    propose=proposer_forms("A solver will see both, and must name the output's type."),
    solve={"reasoning": Form(QUESTION, last_block("output"))},
    grade=grade,
)


def charge_for_length(kind, role, episode, rollout, reward):
    return reward - len(rollout.completion.tokens) / 10_000 if role == "solve" else reward
