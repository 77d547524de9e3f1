"""The names and layouts that a model's tensors have in its files, where transformers has others."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from engine.model.files import WEIGHT_PARTS, TensorIndex, read_index
from engine.model.loading import load_skeleton, open_weights


class FileLayout:
    """How a model is stored. That follows from the config in `folder`, and the index of its tensors."""

    def __init__(self, folder: Path, index: TensorIndex) -> None:
        self.index = index
        self._skeleton = load_skeleton(folder, index)
        prefix = f"{self._skeleton.base_model_prefix}."
        has_prefix = not index or any(prefix in name for name in index)
        self._left_out = "" if has_prefix else prefix  # as in a model that was saved without its head
        parameters = self._skeleton.named_parameters(remove_duplicate=False)
        trained = self.stored({name: weight.detach() for name, weight in parameters})
        self._untrained = [name for name in index if name not in trained]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, read_index(folder))

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's parameters as its files have them: each expert apart, for example."""
        stored = revert_weight_conversion(self._skeleton, dict(tensors))
        return {name.removeprefix(self._left_out): tensor.contiguous() for name, tensor in stored.items()}

    def whole(self, parameters: Mapping[str, Tensor], original: Callable[[], Path]) -> dict[str, Tensor]:
        """All that the files hold. What is not trained, such as a vision tower, is read from `original`."""
        if not self._untrained:
            return self.stored(parameters)
        with open_weights(original(), WEIGHT_PARTS) as tensors:
            return self.stored(parameters) | {name: tensors[name][...] for name in self._untrained}
