"""A learner rank at full size, on tensors that have shapes and no data, and the bytes that it holds."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.nn.attention import bias, varlen
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.learning import trainer
from engine.model import attention


class Meter(TorchDispatchMode):
    """Counts the bytes of every storage that an operator makes, for as long as it lives."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self._peak = 0
        self._sizes = {}
        self._paused = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operators on the local shards.
        result = operator(*args, **(kwargs or {}))
        aliased = any(output.alias_info for output in operator._schema.returns)  # a view, or done in place
        if not self._paused and not aliased:
            for tensor in tree_leaves(result):
                if isinstance(tensor, FakeTensor):
                    self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self._peak = max(self._peak, self.live)

    def take_peak(self):
        """The most bytes held since the last call."""
        peak = self._peak
        self._peak = self.live
        return peak

    def ignoring(self, function):
        """`function`, with what it makes left uncounted."""

        def ignored(*args, **kwargs):
            with patch.object(self, "_paused", True):
                return function(*args, **kwargs)

        return ignored

    def _forget(self, key):
        self.live -= self._sizes.pop(key)


class _Kernel(torch.autograd.Function):
    """Allocates what a GPU's attention kernels do: no scores, but room for each query head's gradients."""

    @staticmethod
    def forward(ctx, query_THD, key_SKD, value_SKD, runs):
        output_THD = query_THD.new_empty(query_THD.shape)
        sums_TH = query_THD.new_empty(query_THD.shape[:2], dtype=torch.float32)
        ctx.save_for_backward(query_THD, key_SKD, value_SKD, output_THD, sums_TH)
        ctx.runs = runs
        return output_THD

    @staticmethod
    def backward(ctx, _):
        query_THD, key_SKD, value_SKD, *_ = ctx.saved_tensors
        T, H, D = query_THD.shape
        S, K, _ = key_SKD.shape
        gradients = [torch.empty_like(tensor) for tensor in (query_THD, key_SKD, value_SKD)]
        scratch = [query_THD.new_empty(T + 128 * ctx.runs, H, D, dtype=torch.float32)]
        if K < H:
            scratch.append(key_SKD.new_empty(2, S, H, D))
        return *gradients, None


def _flash(query, key, value, query_starts, *_, **__):
    return _Kernel.apply(query, key, value, len(query_starts) - 1)


def _efficient(query, key, value, *_, **__):
    output_THD = _Kernel.apply(*(tensor[0].transpose(0, 1) for tensor in (query, key, value)), 1)
    return output_THD.transpose(0, 1)[None]


@contextmanager
def fake_rank(ranks):
    """Makes this process the first of `ranks`, with a GPU's attention. Yields the meter of its memory."""
    meter = Meter()
    resize = torch.UntypedStorage.resize_
    infer_shapes = ShardingPropagator._propagate_tensor_meta_non_cached

    def counted_resize(storage, size):  # how FSDP frees gathered weights
        resize(storage, size)
        meter.count(storage)

    patches = [
        (torch.UntypedStorage, "resize_", counted_resize),
        # `Module.to` swaps fake tensors, which fails while their mode refers to them.
        (torch.utils, "swap_tensors", lambda old, new: setattr(old, "data", new)),
        # These read data.
        (FakeTensor, "tolist", lambda tensor: [0.0] * len(tensor)),
        (FakeTensor, "__bool__", lambda _: True),
        (FakeTensor, "__float__", lambda _: 1.0),
        # These need a GPU.
        (attention, "_is_gpu", lambda _: True),
        (attention, "scaled_dot_product_attention", _efficient),
        (bias, "causal_lower_right", lambda *_: None),
        (varlen, "varlen_attn", _flash),
        # These take none of a GPU's memory.
        (ShardingPropagator, "_propagate_tensor_meta_non_cached", meter.ignoring(infer_shapes)),
        (trainer, "deepcopy", meter.ignoring(trainer.deepcopy)),
        (trainer, "host_tensors", meter.ignoring(trainer.host_tensors)),
    ]
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        mesh = trainer.init_device_mesh("cpu", (ranks,))  # It reads its tensor of ranks.
        for target, name, value in [*patches, (trainer, "init_device_mesh", lambda *_: mesh)]:
            stack.enter_context(patch.object(target, name, value))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield meter


def qwen_config(shape):
    return transformers.Qwen2Config(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
    )


def fake_model(config, attention=None):
    """A model in bf16, as `load_model` would give it."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if attention:
        model.set_attn_implementation(attention)
    return model.eval()
