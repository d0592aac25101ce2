"""The private names through which Transformers and PEFT load, save and inspect quantized weights.

They hold in Transformers 5.17 to 5.27 and PEFT 0.21 to 0.22.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer


class Quantizer(HfQuantizer):
    """Transformers' quantizer, with the three steps that a subclass supplies under public names."""

    quantization_config: Any
    _loading: tuple[PreTrainedModel, list[str]] | None = None

    def before_loading(self, model: PreTrainedModel, files: list[str], conversions: list[Any]) -> list[Any]:
        """Ready `model`, which is on the meta device, for the checkpoint `files`. Return the conversions to apply."""
        raise NotImplementedError

    def after_loading(self, model: PreTrainedModel) -> None:
        raise NotImplementedError

    def expand(self, model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel:
        """Do what `model.dequantize()` asks for."""
        raise NotImplementedError

    # The loader hands over the model and the files in one call, and the conversions in the next.
    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        self._loading = model, options.get("checkpoint_files") or []

    def update_weight_conversions(self, weight_conversions: list[Any], *_: object) -> list[Any]:
        loading, self._loading = self._loading, None
        return weight_conversions if loading is None else self.before_loading(*loading, weight_conversions)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        self.after_loading(model)
        return model

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        return self.expand(model, dtype)


class LoadStep(ConversionOps):
    """Runs a function of a key and its tensors while the loader reads. It returns the tensor to store, or None."""

    def __init__(self, function: Callable[[str, dict[str, Tensor]], Tensor | None], as_stored: bool = False) -> None:
        self.function = function
        self.hf_quantizer = as_stored  # with this, the loader hands tensors over in the checkpoint's own dtype

    def __deepcopy__(self, _: dict) -> "LoadStep":
        return self  # the loader copies each converter, and the function belongs to the one quantizer

    def convert(self, input_dict: dict[str, Any], full_layer_name: str = "", **_: Any) -> dict[str, Tensor]:
        tensors = {pattern.rstrip("$"): tensor for pattern, (tensor,) in input_dict.items()}
        result = self.function(full_layer_name, tensors)
        return {} if result is None else {full_layer_name: result}


class StackingStep(MergeModulelist):
    """As `LoadStep`, for a function that takes a list of tensors for each pattern, one for each expert, as stored."""

    hf_quantizer = True

    def __init__(self, function: Callable[[str, dict[str, list[Tensor]]], Tensor]) -> None:
        super().__init__(dim=0)
        self.function = function

    def __deepcopy__(self, _: dict) -> "StackingStep":
        return self

    def convert(self, input_dict: dict[str, Any], full_layer_name: str = "", **_: Any) -> dict[str, Tensor]:
        lists = {pattern.rstrip("$"): tensors for pattern, tensors in input_dict.items()}
        return {full_layer_name: self.function(full_layer_name, lists)}


def unused_key(model: PreTrainedModel) -> str:
    """Return a key under which the loader passes over a tensor without reporting it."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), "hf_moe_unused"}
    return "hf_moe_unused"


def destinations(model: PreTrainedModel, conversions: list[Any]) -> Callable[[str], tuple[str | None, Any]]:
    """Return a function that says where the loader puts a checkpoint's key.

    It returns the model's key, or None if the model has no use for the tensor, and the converter that it goes through.
    """
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()

    def destination(key: str) -> tuple[str | None, Any]:
        renamed, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if renamed in state:
            return renamed, by_pattern.get(pattern)
        return key if key in state else None, None

    return destination


def with_suffix(converter: WeightConverter, suffix: str) -> WeightConverter:
    """Return a converter that does the same to the tensors whose keys have this suffix, such as a weight's scales."""
    sources, targets = (
        [pattern.rstrip("$") + suffix for pattern in patterns]
        for patterns in (converter.source_patterns, converter.target_patterns)
    )
    copy = WeightConverter(sources, targets, converter.operations)
    copy.scope_prefix, copy.base_model_prefix = converter.scope_prefix, converter.base_model_prefix
    return copy


class ExactRenaming(WeightRenaming):
    """Renames the keys of a checkpoint that are in a table, and applies to all others the renamings `otherwise`.

    One pattern for each key would be slow to match.
    """

    def __init__(self, new_keys: dict[str, str], otherwise: Sequence[WeightRenaming] = ()) -> None:
        super().__init__("unused", "unused")
        self.new_keys, self.otherwise = new_keys, otherwise

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if source_key in self.new_keys:
            return self.new_keys[source_key], None
        for renaming in self.otherwise:
            source_key, _ = renaming.rename_source_key(source_key)
        return source_key, None


def planned_dtypes(model: PreTrainedModel) -> dict[str, torch.dtype]:
    """Return the dtype that the loader gives each tensor of an unquantized model. Some stay in float32."""
    dtypes = {key: tensor.dtype for key, tensor in model.state_dict().items()}
    for glob, dtype in model._get_dtype_plan(model.config.dtype).items():
        pattern, *_ = build_glob_alternation([glob])
        dtypes |= {key: dtype for key in dtypes if pattern.search(key)}
    return dtypes


def mark_initialized(*parts: Any) -> None:
    """Keep the loader from drawing random values for these parameters or modules."""
    for part in parts:
        part._is_hf_initialized = True


def save_under_own_names(model: PreTrainedModel, own: bool) -> None:
    """Choose whether `model` is saved under its own keys. Otherwise saving splits stacked experts as the published
    checkpoints have them, which would leave their scales behind."""
    model._weight_conversions = [] if own else None


def mark_quantized(model: PreTrainedModel, quantized: bool) -> None:
    """Set or clear the flags by which Transformers and PEFT tell that `model` is quantized."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
            if quantized:
                module.config._is_quantized = True
    vars(model).pop("is_loaded_in_8bit", None)
    if quantized:
        model.is_loaded_in_8bit = _OnlyForKbitTraining()


class _OnlyForKbitTraining:
    """A flag that is true for PEFT's `prepare_model_for_kbit_training` and false for everyone else.

    That function turns checkpointing on only for the quantizers that it lists, and bitsandbytes' flag is the one way to
    join them. But TRL reads the same flag, and would cast the adapters to bfloat16. This can go once PEFT asks for
    `is_quantized`.
    """

    def __bool__(self) -> bool:
        return sys._getframe(1).f_code.co_name == "prepare_model_for_kbit_training"


class Codes(nn.Parameter):
    """The codes (E, out, elements) of a quantized weight, as a parameter under that weight's name.

    What they stand for is kept in the class, since libraries that move a parameter make a new one of the same class.
    """

    per_element: int
    transposed: bool
    """Whether the module would store the plain weight as (E, in, out)."""

    @property
    def ds_shape(self) -> torch.Size:
        """The plain weight's shape. PEFT looks here first, for the sake of DeepSpeed's partitioned parameters."""
        num_experts, height, elements = self.shape
        width = elements * self.per_element
        return torch.Size((num_experts, width, height) if self.transposed else (num_experts, height, width))

    def requires_grad_(self, mode: bool = True) -> "Codes":
        if mode:
            raise ValueError(
                "Quantized experts cannot be trained. Put LoRA on them, or call hf_moe.dequantize_experts(model) first."
            )
        return self

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return as_codes, (self.data, self.per_element, self.transposed)


def as_codes(codes: Tensor, per_element: int, transposed: bool) -> Codes:
    return _codes_class(per_element, transposed)(codes, False)


@cache
def _codes_class(per_element: int, transposed: bool) -> type[Codes]:
    return type("Codes", (Codes,), {"per_element": per_element, "transposed": transposed})
