"""A model's parameters as a checkpoint stores them: renamed, cut into a key for each expert, or quantized."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_moe.compat.conversions import Conversion, find_conversions
from hf_moe.prepare.quantization.config import METHOD, stated_quantization
from hf_moe.prepare.quantization.modules import expert_weights
from hf_moe.storage.loading import Name, read_config
from hf_moe.storage.rewriting.checkpoint import Checkpoint, CheckpointWriter
from hf_moe.storage.rewriting.encodings import Plain, StoredWeight
from hf_moe.storage.rewriting.recognition import find_weights
from hf_moe.storage.rewriting.toolkit_matrix import Context, ToolkitMatrix

Read = Callable[[str, int | None], Tensor]
"""Returns a parameter by its name, in float32. Given an index, it returns that expert of a stack of experts."""


def expert_stacks(model: PreTrainedModel) -> dict[str, Any]:
    """Return the name of each parameter that stacks the routed experts' matrices, with the module that has it."""
    return {name: module for name, module, _ in expert_weights(model)}


class StoredModel:
    """Reads the parameters of a model from a checkpoint, one at a time, and a stack of experts one expert at a time.

    A weight that the model has no parameter for, such as a prediction layer's, counts as a parameter whose name is its
    key. So whatever is written from a `StoredModel` loses nothing for being unknown.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: Mapping[str, StoredWeight],
        model: PreTrainedModel,
        quantization: Mapping[str, Any] | None = None,
    ) -> None:
        """Describe a checkpoint.

        Args:
            checkpoint: The tensors.
            weights: How those tensors hold weights.
            model: The model that they are for. Only its structure is used.
            quantization: The `quantization_config` of the checkpoint's config.json.
        """
        self.checkpoint, self.weights, self.model, self.quantization = (
            checkpoint,
            weights,
            model,
            dict(quantization or {}),
        )
        self.is_own_format = self.quantization.get("quant_method") == METHOD
        """Whether hf_moe has quantized the experts. Every weight is then stored under its parameter's name."""
        self.stacks = expert_stacks(model)
        known = find_conversions(model, {key: weight.shape for key, weight in weights.items()}, self.is_own_format)
        used = {key for conversion in known for key in conversion.all_keys}
        self.unknown = [key for key in weights if key not in used]
        """The keys of the weights that the model has no parameter for."""
        self.conversions = [*known, *(Conversion([key], {key: [key]}) for key in self.unknown)]
        self._by_name = {name: conversion for conversion in reversed(self.conversions) for name in conversion.names}
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._last_read: tuple[str, Tensor] | None = None

    @classmethod
    def open(cls, name: Name, revision: str | None, model: PreTrainedModel) -> "StoredModel":
        """Open the checkpoint in a folder or on the Hub as the parameters of `model`."""
        checkpoint, quantization = Checkpoint.open(name, revision), stated_quantization(read_config(name, revision))
        transposed = any(module.is_transposed for module in expert_stacks(model).values())
        return cls(checkpoint, find_weights(checkpoint.specs, quantization, transposed), model, quantization)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype that most of the plain weights have."""
        sizes: Counter[torch.dtype] = Counter()
        for shape, encoding in self.weights.values():
            if isinstance(encoding, Plain) and encoding.dtype.is_floating_point:
                sizes[encoding.dtype] += math.prod(shape)
        return max(sizes, key=sizes.__getitem__)

    def format_of(self, name: str) -> str | None:
        """Return the quantized format in which the parameter `name` is stored, or None if it is plain."""
        return self.weights[self.key_of(name)].encoding.format

    def key_of(self, name: str) -> str:
        """Return the key of the weight that holds the parameter `name`, or of the first of several."""
        return self._stored_as(name).all_keys[0]

    def file_of(self, key: str) -> str:
        """Return the name of the file that holds the weight `key`."""
        shape, encoding = self.weights[key]
        return self.checkpoint.file_name(next(iter(encoding.specs(key, shape))))

    def conversion_of(self, name: str) -> Conversion | None:
        """Return where the parameter `name` is stored, or None if it is not. A tied one is stored by its partner."""
        ties = self.model.all_tied_weights_keys
        partners = [ties.get(name), *(target for target, source in ties.items() if source == name)]
        return next((self._by_name[each] for each in (name, *partners) if each in self._by_name), None)

    def stores(self, name: str) -> bool:
        """Return whether the parameter `name` has a weight of its own."""
        return name in self._by_name

    def pieces(self, conversion: Conversion) -> Sequence[int | None]:
        """Return the indices of the experts that can be read on their own, or [None] if all must be read at once."""
        name, *others = conversion.names
        stored = [self.weights[key] for key in conversion.all_keys]
        if name in self.shapes:
            count = self.shapes[name][0] if name in self.stacks and not others else None
        else:
            count = stored[0].shape[0] if len(stored[0].shape) == 3 else None
        stacked = all(len(weight.shape) == 3 and weight.shape[0] == count for weight in stored)
        apart = all(len(keys) == count for keys in conversion.keys.values())
        return range(count) if count and (stacked or apart) else [None]

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """Return the parameter `name` in float32, or one `expert` of it."""
        conversion = self._stored_as(name)
        if expert is not None and self.pieces(conversion) == [None]:
            if self._last_read is None or self._last_read[0] != name:
                self._last_read = name, self.read(name)
            return self._last_read[1][expert]

        weights = {
            pattern: [self._decode(key, rows) for key, rows in self._places(keys, expert)]
            for pattern, keys in conversion.keys.items()
        }
        expected = self.shapes.get(name)
        misfit = ValueError(
            f"The checkpoint's weights for {name} do not have the shapes that its config.json calls for, or some are "
            "missing. Save or download it again."
        )
        try:
            parameters = conversion.to_model(weights, self.model)
        except RuntimeError as error:  # They cannot be stacked or joined.
            raise misfit from error
        parameter = parameters[conversion.names.index(name) if name in conversion.names else 0]
        if expected is not None and parameter.shape != (expected if expert is None else (1, *expected[1:])):
            raise misfit
        return parameter if expert is None else parameter[0]

    def write(
        self,
        writer: CheckpointWriter,
        conversion: Conversion,
        expert: int | None,
        before: Sequence[Tensor] | None,
        after: Sequence[Tensor],
        original: "StoredModel | None" = None,
    ) -> None:
        """Write the parameters of `conversion`, or one `expert` of them, keeping their change from `before`.

        They keep what they can of the scales in the checkpoint `original`, which has them in the same layout.
        """

        def as_stored(parameters: Sequence[Tensor]) -> list[Tensor]:
            return conversion.to_checkpoint([each if expert is None else each[None] for each in parameters], self.model)

        places = [place for keys in conversion.keys.values() for place in self._places(keys, expert)]
        olds = [None] * len(places) if before is None else as_stored(before)
        for (key, rows), old, new in zip(places, olds, as_stored(after), strict=True):
            shape, encoding = self.weights[key]
            if isinstance(encoding, ToolkitMatrix):
                parts = zip(encoding.names, encoding.specs(key, shape), strict=True)
                stored = {name: original.checkpoint.read(part) for name, part in parts} if original else {}
                tensors = encoding.encode(old, new, Context((before or after)[0], after[0], stored))
            elif encoding.format and new.ndim == 3:
                each_expert = [encoding.encode(old if old is None else old[i], new[i]) for i in range(len(new))]
                tensors = tuple(map(torch.stack, zip(*each_expert, strict=True)))
            else:
                tensors = encoding.encode(old, new)
            for part, tensor in zip(encoding.specs(key, shape), tensors, strict=True):
                writer.write(part, tensor, rows and rows.start)

    def copy(self, writer: CheckpointWriter, conversion: Conversion, expert: int | None) -> None:
        """Hand `writer` the bytes of the parameters of `conversion`, or of one `expert` of them."""
        for key, rows in (place for keys in conversion.keys.values() for place in self._places(keys, expert)):
            for part in self.weights[key].encoding.specs(key, self.weights[key].shape):
                if rows is None:
                    writer.copy(part, self.checkpoint)
                else:
                    writer.write(part, self.checkpoint.read(part, rows), rows.start)

    def _stored_as(self, name: str) -> Conversion:
        if (conversion := self.conversion_of(name)) is None:
            raise ValueError(
                f"The checkpoint lacks {name}, which its config.json calls for. Save or download it again."
            )
        return conversion

    def _places(self, keys: list[str], expert: int | None) -> list[tuple[str, slice | None]]:
        """Return the keys, and the rows of each, that hold `expert`, among the `keys` that match one pattern."""
        if expert is None:
            return [(key, None) for key in keys]
        is_stacked = len(self.weights[keys[0]].shape) == 3
        return [(keys[0], slice(expert, expert + 1))] if is_stacked else [(keys[expert], None)]

    def _decode(self, key: str, rows: slice | None) -> Tensor:
        shape, encoding = self.weights[key]
        tensors = [self.checkpoint.read(part, rows) for part in encoding.specs(key, shape)]
        if encoding.format and len(shape) == 3:
            return torch.stack([encoding.decode(*expert) for expert in zip(*tensors, strict=True)])
        return encoding.decode(*tensors)
