"""The quantizer through which `from_pretrained` quantizes experts, or loads those that hf_moe has saved quantized."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, PrefixChange, WeightConverter
from transformers.quantizers import register_quantizer

from hf_moe.compat.quantization import LoadStep, Quantizer, mark_initialized, planned_dtypes
from hf_moe.kernels.formats import QuantizedWeight, quantize
from hf_moe.prepare.quantization.config import METHOD, ExpertQuantizationConfig
from hf_moe.prepare.quantization.dequantizing import dequantize_experts
from hf_moe.prepare.quantization.modules import (
    ExpertWeight,
    expert_weights,
    non_finite_fault,
    quantizable_weights,
    quantized_bytes,
)
from hf_moe.prepare.quantization.serving import serve_quantized


@register_quantizer(METHOD)
class ExpertQuantizer(Quantizer):
    """Loads a model with quantized experts. Such a model also keeps one as its `hf_quantizer`.

    Transformers replaces any error that is raised while a tensor loads by a general one. So such faults are collected,
    and the first is raised when loading ends.
    """

    is_trainable = True
    is_compileable = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weights: dict[str, ExpertWeight] = {}
        """The weights that will be quantized, by key."""
        self.plain_weights: list[ExpertWeight] = []
        self.plain_shapes: dict[ExpertWeight, tuple[int, ...]] = {}
        """The shape (E, out, in) of every weight of the experts, quantized or not."""
        self.shapes: dict[str, torch.Size] = {}
        """The shape that the config gives each tensor."""
        self.dtypes: dict[str, torch.dtype] = {}
        self.awaited: set[str] = set()
        """The keys of the experts' tensors that the checkpoint has not supplied yet."""
        self.in_parts: set[str] = set()
        """The keys of the tensors that are loaded a few experts at a time."""
        self.faults: list[str] = []

    def is_serializable(self, **_: object) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("Quantized experts cannot be offloaded to disk. Give device_map more memory.")

    def before_loading(self, model: PreTrainedModel, files: list[str], conversions: list[Any]) -> list[Any]:
        self.dtypes = planned_dtypes(model)
        self.plain_shapes = {weight: tuple(weight.value.shape) for weight in expert_weights(model)}
        conversions = self.make_parameters(model, files, conversions)
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        return conversions

    def make_parameters(self, model: PreTrainedModel, files: list[str], conversions: list[Any]) -> list[Any]:
        """Give the empty model the parameters that the checkpoint has. Return the conversions that load them."""
        config = self.quantization_config
        weights = quantizable_weights(model, config.format)
        self.plain_weights = [weight for end in config.unquantized for weight in _ending_in(end, weights)]
        self.weights = {weight.key: weight for weight in weights if weight not in self.plain_weights}
        if not self.pre_quantized:
            self.awaited = set(self.weights)
            return conversions

        for weight in self.weights.values():
            weight.set_quantized(QuantizedWeight.empty(config.format, weight.value.shape, "meta"))
            mark_initialized(weight.module)
            prefix = weight.key.removesuffix(weight.name)
            self.awaited |= {prefix + name for name, _ in weight.module.named_parameters(recurse=False)}
        ends = sorted({".".join(key.split(".")[-2:]) for key in self.awaited})
        arrivals = [WeightConverter(rf"\.{re.escape(end)}$", f".{end}", [LoadStep(self._receive)]) for end in ends]
        # The checkpoint has the model's own keys. Only a prefix may differ, as when a vision tower is left out.
        return [*(conversion for conversion in conversions if isinstance(conversion, PrefixChange)), *arrivals]

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: object) -> bool:
        return param_name in self.weights  # for a quantized checkpoint, this only leaves the check of shapes to us

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        if self.pre_quantized or param_name not in self.weights:
            return param.element_size()
        return quantized_bytes(self.weights[param_name].value.shape, self.quantization_config.format) / param.numel()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _receive(self, key: str, tensors: dict[str, Tensor]) -> Tensor | None:
        """Note that the checkpoint has this tensor of the experts, and pass it on if it has the right shape."""
        (tensor,) = tensors.values()
        self.awaited.discard(key)
        return tensor if self.has_right_shape(key, tensor) else None

    def has_right_shape(self, key: str, tensor: Tensor) -> bool:
        """Return whether `tensor` has the shape that the config gives `key`, and note a fault if it has not."""
        expected = tuple(self.shapes[key])
        found = (expected[0], *tensor.shape[1:]) if key in self.in_parts else tuple(tensor.shape)
        if found != expected:
            self.faults.append(
                f"{key} is {found} in the checkpoint, but {expected} by its config. Save or download it again."
            )
        return found == expected

    @contextmanager
    def loading_part(self, module: nn.Module, prefix: str) -> Iterator[None]:
        """Surround the loading of a few of the experts of `module`, whose keys begin with `prefix`.

        Afterwards the module holds them in their final form, and `after_loading` leaves it alone.
        """
        weights = [weight for weight in self.weights.values() if weight.module is module]
        self.in_parts |= {*module.state_dict(prefix=prefix), *(weight.key for weight in weights)}
        yield
        self._check(module.state_dict(prefix=prefix, keep_vars=True))
        for weight in weights:
            weight.set_quantized(self.take_loaded(weight))

    def _check(self, tensors: dict[str, Tensor]) -> None:
        """Give the plain ones of these loaded `tensors` their dtype, and raise the first fault that has been found."""
        # Given a quantizer, Transformers 5.17 checks no shape, and leaves renamed tensors in the checkpoint's dtype.
        for key, tensor in tensors.items():
            if key in self.dtypes and key not in self.weights and self.has_right_shape(key, tensor):
                tensor.data = tensor.data.to(self.dtypes[key])
        if self.faults:
            raise ValueError(self.faults[0])

    def after_loading(self, model: PreTrainedModel) -> None:
        self._check({key: value for key, value in model.state_dict(keep_vars=True).items() if key not in self.in_parts})
        if self.awaited:
            raise ValueError(f"The checkpoint lacks {min(self.awaited)}. Save or download it again.")

        for weight in self.weights.values():
            if weight.key not in self.in_parts:
                weight.set_quantized(self.take_loaded(weight))  # the loader has made ordinary parameters
        for _, module, name in self.plain_weights:
            getattr(module, name).requires_grad_(False)
        unquantized = [_from_block_on(weight.key) for weight in self.plain_weights]
        config = ExpertQuantizationConfig(self.quantization_config.format, METHOD, unquantized)
        del model.hf_quantizer  # the model keeps a new one, which holds nothing of this load
        serve_quantized(model, ExpertQuantizer(config, pre_quantized=False))

    def take_loaded(self, weight: ExpertWeight) -> Any:
        """Return the `QuantizedWeight` that the loader has put in the place of `weight`, for all experts or a few."""
        return weight.value

    def expand(self, model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel:
        return dequantize_experts(model, dtype)


class _Quantize(ConversionOps):
    """Quantizes a weight as soon as it has been read, and puts it in its module."""

    def __init__(self, quantizer: ExpertQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], missing_keys: Any = None, **_: Any) -> dict:
        quantizer = self.quantizer
        for key, value in input_dict.items():
            weight, tensor = quantizer.weights[key], value[0] if isinstance(value, list) else value
            quantizer.awaited.discard(key)
            if not quantizer.has_right_shape(key, tensor):
                continue
            if fault := non_finite_fault(key, tensor):
                quantizer.faults.append(fault)
            tensor = tensor.mT if weight.module.is_transposed else tensor
            weight.set_quantized(quantize(tensor, quantizer.quantization_config.format))
            mark_initialized(getattr(weight.module, weight.name), getattr(weight.module, f"{weight.name}_scales"))
            missing_keys.discard(key)
        return {}


def _ending_in(end: str, weights: list[ExpertWeight]) -> list[ExpertWeight]:
    if found := [weight for weight in weights if f".{weight.key}".endswith(f".{end}")]:
        return found
    example = _from_block_on(weights[0].key)
    raise ValueError(f"unquantized has {end!r}, which ends the key of no expert weight. Use keys such as {example!r}.")


def _from_block_on(key: str) -> str:
    """Drop what comes before the list of blocks, since that depends on the class that opens the checkpoint."""
    found = re.search(r"[^.]+\.\d+\..*", key)
    return found.group() if found else key
