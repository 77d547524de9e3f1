"""Tiny random models, made on the spot, and what plain transformers says of them."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.learning.publishing import write_model, write_version

ARCHITECTURES = ("llama", "qwen2", "qwen3")
END = 256
CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def make_model(folder, architecture="llama", **overrides):
    """One token to a byte, and weights so large that a wrong key or position shows in the logprobs."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT
    ).save_pretrained(folder)
    settings = {
        "vocab_size": 320,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "tie_word_embeddings": architecture != "qwen3",
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings | overrides)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_distributions(model, prompt, tokens, temperature=1.0):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def plain_logprobs(model, prompt, tokens, temperature=1.0):
    return plain_distributions(model, prompt, tokens, temperature)[range(len(tokens)), tokens]


@torch.no_grad()
def gap(model, prompt, completion, temperature=1.0):
    """The mean distance of a sample's logprobs from the model's."""
    expected = plain_logprobs(model, prompt, completion.tokens, temperature)
    return float((expected - torch.tensor(completion.logprobs)).abs().mean())


@torch.no_grad()
def perturbed(folder, seed):
    model = plain_model(folder)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).bfloat16())
    return model


def as_version(model, version, folder, rename=lambda name: name):
    tensors = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
    weights = write_version(tensors, version, folder)
    write_model({rename(name): tensor for name, tensor in tensors.items()}, Path(weights.folder))
    return weights
