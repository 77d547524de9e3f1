"""Tiny random models, made on the spot, and what plain transformers says of them."""

from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.learning.publishing import PolicyWriter
from engine.messages import Weights

ARCHITECTURES = ("llama", "qwen2", "qwen3")
END = 256
LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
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
    return (logits.float() / temperature).log_softmax(-1)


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


@torch.no_grad()
def adapted(folder, seed=None, rank=4):
    """The model under plain PEFT. With a seed, its adapters are far from doing nothing."""
    settings = peft.LoraConfig(r=rank, lora_alpha=32, target_modules=LINEAR_LAYERS, task_type="CAUSAL_LM")
    model = peft.get_peft_model(plain_model(folder), settings)
    if seed is not None:
        torch.manual_seed(seed)
        for parameter in trained(model).values():
            parameter.copy_((0.05 * torch.randn_like(parameter)).bfloat16())
    return model


def trained(model):
    """The parameters that are not frozen, by the names that the learner has for them."""
    return {
        name.removeprefix("base_model.model."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def as_version(model, version, folder, dtype=torch.float32, rename=lambda name: name):
    if isinstance(model, peft.PeftModel):
        adapter = folder / f"adapter-{version}"
        model.save_pretrained(adapter)
        return Weights(version, str(adapter), {}, adapter=True)
    tensors = {name: parameter.detach().to(dtype) for name, parameter in model.named_parameters()}
    writer = PolicyWriter({})
    weights = writer.write_version(tensors, version, folder)
    writer.write({rename(name): tensor for name, tensor in tensors.items()}, Path(weights.folder))
    return weights
