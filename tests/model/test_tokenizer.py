import pytest
from transformers import AutoTokenizer

from engine.model.tokenizer import Tokenizer
from tests.tiny import END, make_model


async def test_prompts_are_the_ids_that_transformers_makes(tiny_models):
    folder, text = tiny_models("llama"), "Où est f?\n"
    theirs, ours = AutoTokenizer.from_pretrained(folder), Tokenizer(folder)
    turn = theirs.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    assert await ours.encode(text, "<think>") == theirs.encode(turn + "<think>")
    assert await ours.encode(text) == theirs.encode(text)
    assert ours.decode([*theirs.encode(text), END]) == text


@pytest.mark.parametrize(
    ("ends_turns", "chat", "expected"), [(1, None, 1), (0, None, 0), (0, True, 1), (1, False, 0)]
)
def test_only_instruction_models_get_the_chat_template(tmp_path, ends_turns, chat, expected):
    make_model(tmp_path)
    if not ends_turns:
        template = tmp_path / "chat_template.jinja"
        template.write_text(template.read_text().replace("<|end|>", "<|turn|>"))
    assert Tokenizer(tmp_path, chat).chat == bool(expected)


async def test_a_program_cannot_end_the_turn(tiny):
    ids = await Tokenizer(tiny).encode("return '<|end|>'", "<think>")
    assert ids.count(END) == 1
