"""Transformers' conversions between a checkpoint's keys and a model's parameters, run on a few tensors at a time.

Transformers runs them only on a whole model, while it loads or saves one. Their classes are not documented, and are
used here as they stand in 5.17 to 5.27.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(eq=False)
class Conversion:
    """How some of a model's parameters are made from some of a checkpoint's weights. Most often it is one from one."""

    names: list[str]
    """The parameters."""
    keys: dict[str, list[str]] = field(default_factory=dict)
    """The weights, by the pattern that they match. A pattern with a wildcard has a key for each expert."""
    converter: Any = None
    """Transformers' recipe, or None if the weight is only renamed."""
    is_matched: bool = False
    """Whether a recipe of Transformers matches the keys, even one that leaves weights of these shapes as they are."""
    is_ours: bool = False
    """Whether the recipe is one of the `per_expert_converters`, without which Transformers cannot load the keys."""

    @property
    def only_stacks(self) -> bool:
        """Whether the recipe stacks a matrix for each expert, and at most joins the rows of several such stacks."""
        steps = [(type(step), getattr(step, "dim", None)) for step in getattr(self.converter, "operations", ())]
        return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def to_model(self, weights: Mapping[str, list[Tensor]], model: PreTrainedModel) -> list[Tensor]:
        """Return the parameters, given the weights for each pattern. They may be those of a single expert."""
        return self._run(self.converter, dict(weights), model)

    def to_checkpoint(self, parameters: Sequence[Tensor], model: PreTrainedModel) -> list[Tensor]:
        """Return the weights in the order of `all_keys`. This is the reverse of `to_model`."""
        if self.converter is None:
            return list(parameters)
        reverse = self.converter.reverse_transform()
        inputs = {pattern: [each] for pattern, each in zip(reverse.source_patterns, parameters, strict=True)}
        return self._run(reverse, inputs, model)

    def _run(self, converter: Any, tensors: dict[str, Any], model: PreTrainedModel) -> list[Tensor]:
        for operation in converter.operations if converter else ():
            tensors = operation.convert(
                tensors,
                source_patterns=converter.source_patterns,
                target_patterns=converter.target_patterns,
                full_layer_name=self.names[0],
                model=model,
                config=model.config,
            )
        return [each for value in tensors.values() for each in (value if isinstance(value, list) else [value])]


def per_expert_converters(converters: Sequence[WeightConverter]) -> list[WeightConverter]:
    """Return recipes that stack a matrix for each expert, to be tried after a model's own `converters`.

    Quantization toolkits split the stacks even of families that Transformers knows only stacked, such as Gemma 4.
    """
    halves = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    ours = [
        WeightConverter(halves, "experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(dim=0)]),
    ]
    taken = {pattern for converter in converters for pattern in converter.source_patterns}
    return [each for each in ours if taken.isdisjoint(each.source_patterns)]


def find_conversions(model: PreTrainedModel, shapes: Shapes, own_names: bool = False) -> list[Conversion]:
    """Return how `from_pretrained` would fill `model` from weights of these keys and shapes.

    A weight that it would pass over is left out, unless the `per_expert_converters` take it.
    With `own_names`, it is one that applies no conversion.
    """
    transforms, state = [] if own_names else get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    ours = [] if own_names else per_expert_converters(converters)
    converters += ours
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    found: dict[str, Conversion] = {}
    for key in sorted(shapes, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            continue
        if pattern is None:
            found.setdefault(name, Conversion([name], {key: [key]}))
            continue
        if name not in found:
            converter = _settled(by_pattern[pattern], shapes[key] == state[name].shape)
            first, *_ = targets = by_pattern[pattern].target_patterns
            names, is_ours = [name.replace(first, target) for target in targets], by_pattern[pattern] in ours
            found[name] = Conversion(names, {}, converter, True, is_ours)
        found[name].keys.setdefault(pattern, []).append(key)
    for conversion in found.values():
        if conversion.converter is not None:
            order = conversion.converter.source_patterns
            conversion.keys = {pattern: conversion.keys[pattern] for pattern in order if pattern in conversion.keys}
    return list(found.values())


def saved_shapes(model: PreTrainedModel, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Return the keys and shapes under which `save_pretrained` stores these parameters of a new `model`."""
    state = model.state_dict()
    saved = revert_weight_conversion(model, {name: torch.empty_like(state[name], device="meta") for name in names})
    return {key: tuple(tensor.shape) for key, tensor in saved.items()}


def kept_in_float32(model: PreTrainedModel, name: str) -> bool:
    """Return whether Transformers keeps the parameter `name` in float32, whatever dtype the model is loaded in."""
    return any(part in name for part in model._keep_in_fp32_modules_strict or ())


def _settled(converter: WeightConverter, shapes_agree: bool) -> WeightConverter | None:
    """Decide now a transposition that depends on the weight's shape, since a single expert has another shape."""
    operations = [
        Transpose(each.dim0, each.dim1) if getattr(each, "check_dims", False) else each
        for each in converter.operations
        if not (getattr(each, "check_dims", False) and shapes_agree)
    ]
    converter = copy.copy(converter)
    converter.operations = operations
    return converter if operations else None
