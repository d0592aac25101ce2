"""The quantizer through which `from_pretrained` loads a checkpoint of compressed-tensors or ModelOpt.

The files' headers show which parameter each tensor belongs to. It is sent there under a key such as
`...experts.gate_up_proj@1@weight_scale`, for the scales of the second of the projections that this parameter joins.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers import register_quantization_config, register_quantizer

from hf_moe.compat.conversions import Conversion, find_conversions, per_expert_converters
from hf_moe.compat.quantization import ExactRenaming, LoadStep, StackingStep, mark_initialized, unused_key
from hf_moe.kernels.formats import QuantizedWeight, fp8
from hf_moe.prepare.quantization.config import ExpertQuantizationConfig
from hf_moe.prepare.quantization.headers import DTYPES, TensorSpec
from hf_moe.prepare.quantization.loading import ExpertQuantizer
from hf_moe.prepare.quantization.modules import ExpertWeight, quantizable_weights
from hf_moe.prepare.quantization.stored import read_headers
from hf_moe.prepare.quantization.toolkits.layouts import (
    MatrixLayout,
    is_for_serving,
    joined_scales,
    matrix_layout,
    quantized_modules,
)
from hf_moe.prepare.quantization.toolkits.settings import MODELOPT_FILE, WAY_OUT

TOOLKIT_METHOD = "hf_moe_toolkit"


@register_quantization_config(TOOLKIT_METHOD)
class _ToolkitConfig(ExpertQuantizationConfig):
    pass


@register_quantizer(TOOLKIT_METHOD)
class _ToolkitQuantizer(ExpertQuantizer):
    """Keeps the routed experts as they are stored, quantized or not, and dequantizes every other weight."""

    def make_parameters(self, model: PreTrainedModel, files: list[str], conversions: list[Any]) -> list[Any]:
        specs = dict(_read_specs(files))
        self.stored = quantized_modules(specs)
        self.layouts: dict[str, list[MatrixLayout]] = {}
        """For each quantized parameter, the layout of its matrix, or those of the projections that it joins."""
        state = model.state_dict()
        endings = {key.rpartition(".")[2] for key in state}
        unused = (key for key in specs if is_for_serving(key) and key.rpartition(".")[2] not in endings)
        self.new_keys = dict.fromkeys(unused, unused_key(model))

        weights = {weight.key: weight for weight in quantizable_weights(model, self.quantization_config.format)}
        shapes = {key: spec.shape for key, spec in specs.items() if key.rpartition(".")[0] not in self.stored}
        shapes |= {f"{module}.weight": () for module in self.stored}
        self._refuse_stacks()
        found = {conversion.names[0]: conversion for conversion in find_conversions(model, shapes)}
        for key, conversion in found.items():
            if not any(map(self._is_quantized, conversion.all_keys)):
                continue
            if key in weights:
                self._route_experts(weights[key], conversion)
            else:
                self._route_matrix(conversion, state[key].shape)
        for key, weight in weights.items():
            if key not in self.weights:
                _check_plain(weight, found.get(key), specs)
                self.plain_weights.append(weight)

        self.quantization_config.format = format = self._one_format()
        for weight in self.weights.values():
            weight.set_quantized(QuantizedWeight.empty(format, weight.value.shape, "meta"))
            mark_initialized(weight.module)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        converters += per_expert_converters(converters)
        return [ExactRenaming(self.new_keys, renamings), *self._converters(), *converters]

    def _is_quantized(self, key: str) -> bool:
        return key.endswith(".weight") and key.removesuffix(".weight") in self.stored

    def _refuse_stacks(self) -> None:
        """Raise for quantized tensors that hold all the experts at once, on whose axes publishers do not agree."""
        for module, tensors in self.stored.items():
            if stacks := [name for name, spec in tensors.items() if len(spec.shape) == 3]:
                raise ValueError(
                    f"{module}.{min(stacks)} holds all the experts, where hf_moe reads one each. {WAY_OUT}"
                )

    def _route(self, key: str, destination: str) -> MatrixLayout:
        """Send the tensors of the checkpoint's weight `key` to `destination`, and return their layout."""
        module = key.removesuffix(".weight")
        layout = matrix_layout(module, self.stored[module], self.quantization_config.format)
        self.new_keys |= {f"{module}.{part}": f"{destination}@{part}" for part in layout.parts}
        return layout._replace(companions={})

    def _route_matrix(self, conversion: Conversion, shape: torch.Size) -> None:
        """Have a quantized weight that is no routed expert's, such as attention's, dequantized as it loads."""
        name, key = conversion.names[0], conversion.all_keys[0]
        if conversion.converter is not None or not name.endswith("weight"):
            raise ValueError(f"{key} is quantized, and Transformers splits or joins it as it loads. {WAY_OUT}")
        self.layouts[name] = [layout := self._route(key, name)]
        _check_shape(name, layout, tuple(shape))

    def _route_experts(self, weight: ExpertWeight, conversion: Conversion) -> None:
        """Check that each projection in `weight` has a matrix for each expert, all alike, and have those stacked."""
        num_experts, height, width = weight.value.shape
        if weight.module.is_transposed or not conversion.only_stacks:
            raise ValueError(f"Transformers does more to the matrices of {weight.key} than stack them. {WAY_OUT}")
        projections = []
        for number, keys in enumerate(conversion.keys.values()):
            if [int(re.findall(r"\.(\d+)\.", key)[-1]) for key in keys] != [*range(num_experts)]:
                raise ValueError(_lacks_part(weight))
            if plain := [key for key in keys if not self._is_quantized(key)]:
                raise ValueError(f"{plain[0]} is not quantized, but others in {weight.key} are. {WAY_OUT}")
            first, *others = (self._route(key, f"{weight.key}@{number}") for key in keys)
            if unlike := [key for key, layout in zip(keys[1:], others, strict=True) if layout != first]:
                raise ValueError(f"{unlike[0]} is stored otherwise than {keys[0]}. {WAY_OUT}")
            projections.append(first)

        shape = (height // len(conversion.converter.source_patterns), width)
        if len(projections) < len(conversion.converter.source_patterns):
            raise ValueError(_lacks_part(weight))
        for layout in projections:
            _check_shape(weight.key, layout, shape)
        if len(projections) > 1 and projections[0].format == "fp8" and shape[0] % fp8.BLOCK:
            raise ValueError(
                f"The experts are {shape[0]} wide, so one FP8 block would span the gate and up projections. {WAY_OUT}"
            )
        self.weights[weight.key], self.layouts[weight.key] = weight, projections

    def _one_format(self) -> str:
        """Return the format of all the quantized experts."""
        examples = {layout.format: key for key in self.weights for layout in self.layouts[key]}
        if not examples:
            raise ValueError(
                f"The checkpoint's settings say {self.quantization_config.format}, but no expert is stored so. If its "
                f"weights are plain, remove its quantization_config and any {MODELOPT_FILE}."
            )
        if len(examples) > 1:
            mixed = " and ".join(f"{format} in {key}" for format, key in examples.items())
            raise ValueError(f"hf_moe holds a model's experts in one format, but these have {mixed}. {WAY_OUT}")
        return next(iter(examples))

    def _converters(self) -> Iterator[WeightConverter]:
        """Yield what takes the tensors under their new keys. The name of every stack of experts ends in `proj`."""
        codes, scales, of_matrices = set(), set(), set()
        for key, layouts in self.layouts.items():
            for number, layout in enumerate(layouts):
                if key in self.weights:
                    codes.add(f"proj@{number}@{layout.codes_name}$")
                    scales |= {f"proj@{number}@{part}$" for part in layout.parts if part != layout.codes_name}
                else:
                    of_matrices |= {f"weight@{part}$" for part in layout.parts}
        yield WeightConverter(sorted(codes), "proj", [StackingStep(self._stack_codes)])
        yield WeightConverter(sorted(scales), "proj_scales", [StackingStep(self._stack_scales)])
        if of_matrices:
            yield WeightConverter(sorted(of_matrices), "weight", [LoadStep(self._decode_matrix, as_stored=True)])

    def _stack_codes(self, key: str, tensors: dict[str, list[Tensor]]) -> Tensor:
        layouts = self.layouts[key]
        stored = zip(*(tensors[f"proj@{n}@{layout.codes_name}"] for n, layout in enumerate(layouts)), strict=True)
        matrices = [layout.codes(codes) for expert in stored for layout, codes in zip(layouts, expert, strict=True)]
        return torch.cat(matrices).unflatten(0, (len(matrices) // len(layouts), -1))

    def _stack_scales(self, key: str, tensors: dict[str, list[Tensor]]) -> Tensor:
        def parts(expert: int, number: int, layout: MatrixLayout) -> tuple[MatrixLayout, dict[str, Tensor]]:
            names = [name for name in layout.parts if name != layout.codes_name]
            return layout, {name: tensors[f"proj@{number}@{name}"][expert] for name in names}

        layouts, experts = self.layouts[key.removesuffix("_scales")], range(len(next(iter(tensors.values()))))
        return torch.stack([joined_scales([parts(expert, *each) for each in enumerate(layouts)]) for expert in experts])

    def _decode_matrix(self, key: str, tensors: dict[str, Tensor]) -> Tensor:
        (layout,) = self.layouts[key]
        return layout.decode({part: tensors[f"weight@{part}"] for part in layout.parts}).to(self.dtypes[key])


def _read_specs(files: list[str]) -> Iterator[tuple[str, TensorSpec]]:
    for key, dtype, shape in read_headers(files).values():
        if dtype not in DTYPES:
            raise ValueError(f"{key} is stored as {dtype}, which hf_moe cannot read. {WAY_OUT}")
        yield key, TensorSpec(DTYPES[dtype], shape)


def _check_shape(key: str, layout: MatrixLayout, shape: tuple[int, ...]) -> None:
    if layout.shape != shape:
        raise ValueError(
            f"The checkpoint has a matrix of {layout.shape} for {key}, but its config asks for {shape}. "
            "Save or download it again."
        )


def _check_plain(weight: ExpertWeight, conversion: Conversion | None, specs: dict[str, TensorSpec]) -> None:
    """Raise unless the checkpoint has all the numbers of a weight that it has not quantized."""
    sizes = [torch.Size(specs[key].shape).numel() for key in (conversion.all_keys if conversion else ())]
    if sum(sizes) != torch.Size(weight.value.shape).numel():
        raise ValueError(_lacks_part(weight))


def _lacks_part(weight: ExpertWeight) -> str:
    return f"The checkpoint lacks part of {weight.key}, or has too much of it. Save or download it again."
