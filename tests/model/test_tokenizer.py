import json
from pathlib import Path
from random import Random

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from engine.config_file import load
from engine.model.tokenizer import Tokenizer
from engine.selfplay.tags import tagged_answer
from tests.tiny import END, make_model

CASES = [json.loads(line) for line in Path(__file__).with_name("templates.jsonl").read_text().splitlines()]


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


def with_special_tokens(tiny, folder, tokens):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
async def test_each_kind_of_template_gives_its_prompt(tiny, tmp_path, case):
    with_special_tokens(tiny, tmp_path, ["<|start|>", "<|you|>", "<|me|>"])
    (tmp_path / "chat_template.jinja").unlink()
    settings = {key: case[key] for key in ("chat_template", "bos_token", "eos_token")}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.chat
    assert tokenizer.spell_out([await tokenizer.encode(case["question"], "<think>")]) == [case["prompt"]]


async def test_tags_that_are_special_tokens_are_written_and_read_as_such(tiny, tmp_path):
    theirs = with_special_tokens(tiny, tmp_path, ["<think>", "</think>", "<answer>", "</answer>"])
    ours = Tokenizer(tmp_path, chat=False)
    reply = "<think>Hm.</think><answer>3</answer>"
    assert await ours.encode(reply) == theirs.encode(reply)
    ids = [*theirs.encode(reply), END]
    assert tagged_answer(ours.decode(ids)) == "3"
    assert await ours.decode_all([ids, [END]]) == [reply, ""]


@pytest.mark.parametrize("preset", ["paper", "paper-3b", "paper-14b", "official"])
def test_an_instruction_model_in_a_preset_of_the_paper_gets_its_template(tiny, preset):
    assert Tokenizer(tiny, load(preset, {"model": str(tiny)}).selfplay.chat).chat


async def test_a_turn_has_the_ids_of_transformers_where_a_space_joins_the_word_after_it(tmp_path):
    words = ["<unk>", "</s>", "[INST]", "[/INST]", "▁", "▁Hi", "<think>"]
    pieces = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, -1.0) for word in words], unk_id=0))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.add_special_tokens(words[1:4])
    template = (
        "[INST] {{ messages[0].content }}[/INST]{% if messages[1] %}{{ messages[1].content }}</s>{% endif %}"
    )
    theirs = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", chat_template=template)
    theirs.save_pretrained(tmp_path)
    assert await Tokenizer(tmp_path).encode("Hi", "<think>") == theirs.encode("[INST] Hi[/INST]<think>")


async def test_a_character_that_takes_several_tokens_is_decoded_whole(tiny):
    tokenizer = Tokenizer(tiny)
    texts = ["plain", "3 → é", "cut"]
    samples = [await tokenizer.encode(text) for text in texts]
    assert len(samples[1]) > len(texts[1])
    assert await tokenizer.decode_all(samples) == texts


async def test_any_ids_are_decoded_as_transformers_does(tiny):
    theirs = AutoTokenizer.from_pretrained(tiny)
    ours = Tokenizer(tiny)
    rng = Random(0)
    for _ in range(500):
        ids = rng.choices(range(len(theirs) + 8), k=rng.randrange(5))  # A model's head may be wider.
        assert await ours.decode_all([ids]) == [theirs.decode(ids, skip_special_tokens=True)]


async def test_a_space_that_belongs_to_the_word_after_it_is_decoded(tmp_path):
    pieces = tokenizers.Tokenizer(tokenizers.models.Unigram([("▁return", -1.0), ("▁x", -1.0)]))
    pieces.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    pieces.save(str(tmp_path / "tokenizer.json"))
    assert await Tokenizer(tmp_path, chat=False).decode_all([[0, 1]]) == ["return x"]
