"""Tiny random models, made on the spot, and what plain transformers says of them."""

import tempfile
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.learning.publishing import PolicyWriter, fingerprints
from engine.messages import Weights

ARCHITECTURES = ("llama", "qwen2", "qwen3")
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 4.0,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_HYBRID |= {
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
}
# What sets each of the other families apart, by its model_type.
FAMILIES = {
    "mistral": {"sliding_window": 16},
    "gemma2": {**_WINDOWS, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 32},
    "gemma3_text": {**_WINDOWS, "query_pre_attn_scalar": 32},
    "gemma3": {**_WINDOWS, "query_pre_attn_scalar": 32},
    "olmo3": _WINDOWS,
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 1024},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "qwen3_5_text": _HYBRID,
    "qwen3_5": _HYBRID,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
# For the multimodal ones: the settings of the vision tower, and of the whole.
_VISION = {
    "gemma3": (
        {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        {"mm_tokens_per_image": 4},
    ),
    "qwen3_5": ({**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 128}, {}),
}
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
        "tie_word_embeddings": architecture not in ("qwen3", "qwen3_moe", "olmo3"),
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    settings |= FAMILIES.get(architecture, {}) | overrides
    if architecture in _VISION:
        vision, others = _VISION[architecture]
        others = {**others, "tie_word_embeddings": settings["tie_word_embeddings"]}
        config = transformers.AutoConfig.for_model(
            architecture, text_config=settings, vision_config=vision, **others
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(architecture, **settings)
        )
    model.bfloat16().save_pretrained(folder)
    return folder


def plain_model(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for unused in ("vision_tower", "multi_modal_projector"):
        if hasattr(model.base_model, unused):
            setattr(model.base_model, unused, None)
    return model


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
    base = plain_model(folder)
    layers = {
        name.rpartition(".")[2]
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name
    }
    settings = peft.LoraConfig(r=rank, lora_alpha=32, target_modules=sorted(layers), task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, settings)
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
    written = Path(tempfile.mkdtemp(prefix=f"version-{version}-", dir=folder))
    PolicyWriter({}).write({rename(name): tensor for name, tensor in tensors.items()}, written)
    return Weights(version, str(written), fingerprints(tensors))
