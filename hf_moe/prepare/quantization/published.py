"""Loads checkpoints that were published in MXFP4 or block FP8, which Transformers' own loaders expand or freeze.

The empty model is given the parameters that the checkpoint has, and after loading their bits are taken as they are.
"""

from collections.abc import Container
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter
from transformers.quantizers import register_quantization_config, register_quantizer

from hf_moe.compat.quantization import ExactRenaming, LoadStep, mark_initialized, with_suffix
from hf_moe.kernels.formats import FORMATS, Format, PublishedLayout, QuantizedWeight, fp8
from hf_moe.prepare.quantization.config import ExpertQuantizationConfig, stated_quantization
from hf_moe.prepare.quantization.loading import ExpertQuantizer
from hf_moe.prepare.quantization.modules import ExpertWeight, quantizable_weights
from hf_moe.prepare.quantization.stored import WAY_ROUND, Source, check_complete, check_source, find_sources
from hf_moe.prepare.quantization.toolkits import settings as toolkits

PUBLISHED_METHOD = "hf_moe_published"
_KEEP_BLOCKS = (MergeModulelist, Concatenate, Transpose)
"""The conversions that move each block of weights as one, and so can be applied to the scales too."""


def published_format(config: PreTrainedConfig) -> str | None:
    """Return the format of the experts of a checkpoint that was published in one of ours, and otherwise None."""
    stated = {"expert_dtype": getattr(config, "expert_dtype", None)} | stated_quantization(config)
    method, block = stated.get("quant_method"), stated.get("weight_block_size")
    if method in toolkits.METHODS:
        return toolkits.experts_format(stated)
    if method == "fp8" and tuple(block or ()) != fp8.FP8.block:
        raise ValueError(
            f"This FP8 checkpoint has weight_block_size={block}, but hf_moe reads blocks of {fp8.BLOCK} by "
            f"{fp8.BLOCK}. {WAY_ROUND}"
        )
    if method == "mxfp4" and stated.get("dequantize"):  # its blocks may run along the other axis than gpt-oss's
        return None
    for format in FORMATS.values():
        layout = _layout(format, method)
        if layout and (layout.config.get("expert_dtype") == "fp4") == (stated["expert_dtype"] == "fp4"):
            return format.name
    return None


def _layout(format: Format, method: str | None) -> PublishedLayout | None:
    """Return the layout in which checkpoints with this `quant_method` store `format`, if they can."""
    layouts = filter(None, (format.published, *format.other_layouts))
    return next((layout for layout in layouts if layout.config["quant_method"] == method), None)


@register_quantization_config(PUBLISHED_METHOD)
class _PublishedConfig(ExpertQuantizationConfig):
    def __init__(self, format: str, quant_method: str, stated_method: str) -> None:
        super().__init__(format, quant_method)
        self.stated_method = stated_method


@register_quantizer(PUBLISHED_METHOD)
class _PublishedQuantizer(ExpertQuantizer):
    """Keeps the routed experts as they are stored, quantized or not, and dequantizes every other weight."""

    def make_parameters(self, model: PreTrainedModel, files: list[str], conversions: list[Any]) -> list[Any]:
        self.format, method = FORMATS[self.quantization_config.format], self.quantization_config.stated_method
        self.layout = cast(PublishedLayout, _layout(self.format, method))
        self.parts: dict[str, dict[str, Tensor]] = {}
        """For each quantized weight, the empty parameters that it is loaded into, by suffix."""
        sources = find_sources(model, files, conversions, self.layout)

        stackers: dict[int, WeightConverter] = {}
        for weight in quantizable_weights(model, self.format.name):
            own = sources.get(weight.key, [])
            if any(source.is_quantized for source in own):
                self._expect_quantized(weight, own)
                stackers |= {id(source.converter): source.converter for source in own if source.converter}
            else:
                check_complete(weight.key, own, getattr(weight.module, weight.name).numel())
                self.plain_weights.append(weight)
        if not self.weights:
            raise ValueError(f"The config says {self.format.name}, but none of the experts is stored so. {WAY_ROUND}")
        if method != "fp8":  # gpt-oss quantizes nothing but its experts, and stores them stacked
            return conversions

        self.scaled = {key for key, some in sources.items() if key not in self.weights and self._is_scaled(key, some)}
        """The keys of the FP8 weights that are not experts'."""
        step = LoadStep(self._dequantize_other, as_stored=True)
        dequantizer = WeightConverter(["weight$", "weight_scale_inv"], "weight", [step])
        for_scales = [with_suffix(stacker, self.layout.scales_suffix) for stacker in stackers.values()]
        # The first converter that matches a key takes it.
        return [ExactRenaming(_usual_keys_of_scales(sources, self.weights)), *for_scales, *conversions, dequantizer]

    def _expect_quantized(self, weight: ExpertWeight, sources: list[Source]) -> None:
        """Check the sources of `weight`, and replace it by empty parameters of the published names and shapes."""
        if self.layout.for_transposed not in (None, weight.module.is_transposed):
            raise ValueError(
                f"The blocks of {weight.key} run down its columns, and hf_moe reads them along its rows. Have "
                "Transformers dequantize the checkpoint, and call quantize_experts."
            )
        for source in sources:
            check_source(source, self.format, self.layout)
            if source.converter and not all(isinstance(step, _KEEP_BLOCKS) for step in source.converter.operations):
                raise ValueError(f"Transformers reorders the rows of {weight.key}, across their blocks. {WAY_ROUND}")
        parts = QuantizedWeight.empty(self.format.name, weight.value.shape, "meta").to_published(self.layout)
        check_complete(weight.key, sources, parts[self.layout.codes_suffix].numel())
        if self.format is fp8.FP8:
            _check_blocks_survive(weight, sources)
        if self._is_stored_transposed(weight):
            parts = {suffix: part.mT for suffix, part in parts.items()}

        setattr(weight.module, weight.name, None)
        for suffix, part in parts.items():
            setattr(weight.module, weight.name + suffix, nn.Parameter(part, False))
        mark_initialized(weight.module)
        self.weights[weight.key], self.parts[weight.key] = weight, parts

    def _is_stored_transposed(self, weight: ExpertWeight) -> bool:
        """Return whether the checkpoint holds the codes and scales of `weight` as (E, in, out)."""
        return weight.module.is_transposed and self.layout.for_transposed is None

    def _is_scaled(self, key: str, sources: list[Source]) -> bool:
        """Return whether a parameter that is no expert's is stored in FP8. Raise if it is, but cannot be read."""
        quantized = [s for s in sources if s.scales is not None or s.values.dtype.startswith("F8")]
        for source in quantized:
            check_source(source, fp8.FP8, fp8.LAYOUT)
            if source.converter is not None or len(source.values.shape) != 2 or not key.endswith("weight"):
                raise ValueError(f"{source.values.key} is in FP8, but is neither experts nor one matrix. {WAY_ROUND}")
        return bool(quantized)

    def _dequantize_other(self, key: str, tensors: dict[str, Tensor]) -> Tensor | None:
        """Dequantize a weight such as attention's, and pass on any that is not in FP8."""
        values, scales = tensors.get("weight"), tensors.get("weight_scale_inv")
        if values is None or (scales is None and key in self.scaled):
            self.faults.append(f"The checkpoint has only one of {key} and its scales. Save or download it again.")
            return None
        if scales is not None:
            values = fp8.scaled(values, fp8.scale_values(scales))
        return values.to(self.dtypes.get(key, values.dtype))

    def take_loaded(self, weight: ExpertWeight) -> QuantizedWeight:
        loaded = {}
        for suffix, expected in self.parts[weight.key].items():
            tensor = getattr(weight.module, weight.name + suffix).data
            if not self.has_right_shape(weight.key + suffix, tensor):
                raise ValueError(self.faults[0])
            if suffix == self.layout.codes_suffix:
                tensor = tensor.to(expected.dtype)  # the loader may have widened them, which loses nothing
            if suffix:
                delattr(weight.module, weight.name + suffix)
            loaded[suffix] = tensor.mT.contiguous() if self._is_stored_transposed(weight) else tensor
        return QuantizedWeight.from_published(self.format.name, loaded, self.layout)


def _check_blocks_survive(weight: ExpertWeight, sources: list[Source]) -> None:
    """Raise unless stacking or transposing the grids of scales gives the grid of the stacked weight."""
    plain_shape = getattr(weight.module, weight.name).shape
    _, height, width = weight.value.shape
    joins_halves = weight.name == "gate_up_proj" and len(sources) not in (1, plain_shape[0])
    if joins_halves and height % (2 * fp8.BLOCK):
        raise ValueError(
            f"The experts are {height // 2} wide, so one FP8 block would span the gate and up projections, each with "
            f"a scale of its own. {WAY_ROUND}"
        )
    # Transformers tells by a tensor's shape whether to transpose it, and a square grid of scales gives nothing away.
    _, down, across = fp8.FP8.scales_shape(plain_shape)
    if len(sources) == 1 and sources[0].values.shape != plain_shape and down == across > 1:
        raise ValueError(
            f"{weight.key} is stored transposed, and {height} by {width} is too nearly square. {WAY_ROUND}"
        )


def _usual_keys_of_scales(sources: dict[str, list[Source]], experts: Container[str]) -> dict[str, str]:
    """Return, for the key of each tensor of scales, one by which the loader's conversions find its parameter."""
    keys = {}
    for key, some in sources.items():
        for values, scales, converter in some:
            if scales is not None:
                # Experts that are stored stacked may be renamed by a rule that does not know of scales.
                weight_key = key if key in experts and converter is None else values.key
                keys[scales.key] = weight_key + fp8.LAYOUT.scales_suffix
    return keys
