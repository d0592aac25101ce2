"""Loads a model's experts a few at a time, straight into the memory where they will live.

Transformers' loader does the reading, renaming, stacking and quantizing. It is shown a layer as if that had only a few
experts, and what it makes of those is copied into the layer's final tensors. So a process reads no expert that it will
not hold, and needs little memory beyond its share, on the GPU and on the host.
"""

import ctypes
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from hf_moe.compat.loader import Loader, Source, loading_by
from hf_moe.compat.quantization import mark_initialized
from hf_moe.kernels.formats import QuantizedWeight, dequantize, quantize
from hf_moe.prepare.quantization.loading import ExpertQuantizer
from hf_moe.prepare.quantization.modules import ExpertWeight, non_finite_fault, quantized_bytes
from hf_moe.prepare.sites import find_moe

# The experts that are read together take this fraction of the process's share, within these bounds.
# Up to three copies of them exist at once: as stored, stacked and joined.
PART_FRACTION = 1 / 32
LEAST_PART_BYTES, MOST_PART_BYTES = 2**22, 2**29


class LayerSize(NamedTuple):
    """How many routed experts a layer has, and the memory that their weights take once they are loaded."""

    num_experts: int
    nbytes: int


class Share(NamedTuple):
    """The experts of one layer that this process holds, and where."""

    experts: range
    device: torch.device
    """The device on which they are stacked and quantized."""
    allocate: Callable[[tuple[int, ...], torch.dtype], Tensor]
    """Returns the memory that a tensor of this shape and dtype stays in."""

    @classmethod
    def on(cls, device: torch.device, experts: range) -> "Share":
        """Return the share of `experts` that stay on `device`."""
        return cls(experts, device, lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device))


class Placement:
    """Says which experts a process reads and where they go. A subclass is made for one load, which has three steps.

    The model is loaded by the class that `placing` returns. Then comes `after_loading`, then any adapter and
    `prepare_moe`, and last `finish`.
    """

    def placing(self, cls: Any, new_format: str | None = None) -> Any:
        """Return a class whose `from_pretrained` is that of `cls`, but reads only each layer's share of the experts.

        A layer whose stored tensors cannot be told apart by expert is read entire, along with the other weights, and
        is put in its place by the later steps.

        Args:
            cls: A model's class or an Auto class.
            new_format: The format to round the experts to, for a checkpoint that holds them in another one.
        """
        return loading_by(partial(_read_model, placement=self, new_format=new_format), cls)

    def shares(self, layers: list[LayerSize]) -> list[Share]:
        """Return this process's share of each of the `layers`, or refuse. No weight has been read yet."""
        raise NotImplementedError

    def after_loading(self, model: nn.Module) -> None:
        """Ready the loaded `model` for an adapter and for `prepare_moe`."""
        raise NotImplementedError

    def finish(self, model: Any) -> Any:
        """Return the prepared `model`, ready to run with its experts where they are."""
        raise NotImplementedError


@dataclass
class _Layer:
    """The routed experts of one layer, before they are read.

    Attributes:
        prefix: What the keys of `module` begin with in the model's state dict.
        module: The module that holds them.
        empty: Its parameters on the meta device, as the checkpoint has them.
        formats: The weights that end up quantized, with the format of each.
        size: Their number and their final size.
        arriving_bytes: Their size as they arrive, before anything is rounded.
    """

    prefix: str
    module: nn.Module
    empty: dict[str, nn.Parameter]
    formats: dict[ExpertWeight, str]
    size: LayerSize
    arriving_bytes: int


def _read_model(loader: Loader, placement: Placement, new_format: str | None) -> Any:
    """Fill the loader's model, and return Transformers' report of that."""
    layers, all_sources = _find_layers(loader, new_format), loader.sources()
    shares = placement.shares([layer.size for layer in layers])
    divisible = [
        (layer, share, sources)
        for layer, share in zip(layers, shares, strict=True)
        if (sources := _sources_by_expert(layer, all_sources, loader.shapes)) is not None
    ]

    # The other weights come first: on their way to a GPU they pass through the host, which is still empty.
    of_experts = {key for *_, sources in divisible for source in sources for key in source.keys}
    left_out = {layer.prefix + name for layer, *_ in divisible for name in layer.empty}
    report = loader.load(loader.shapes.keys() - of_experts, left_out)

    held_bytes = sum(layer.size.nbytes * len(share.experts) // layer.size.num_experts for layer, share, _ in divisible)
    part_bytes = min(max(held_bytes * PART_FRACTION, LEAST_PART_BYTES), MOST_PART_BYTES)
    for layer, share, sources in tqdm(divisible, desc="Loading experts"):
        at_once = max(1, int(part_bytes * layer.size.num_experts / layer.arriving_bytes))
        _read_layer(loader, layer, sources, share, at_once)
    return report


def _find_layers(loader: Loader, new_format: str | None) -> list[_Layer]:
    """Return the layers of the loader's model in order. Our quantizer knows those whose parameters it has replaced."""
    quantizer, prefixes = loader.quantizer, {module: f"{name}." for name, module in loader.model.named_modules()}
    layers = []
    if not isinstance(quantizer, ExpertQuantizer):
        for site in find_moe(loader.model):
            if empty := dict(site.experts.named_parameters(recurse=False)):
                nbytes = sum(weight.nbytes for name, weight in empty.items() if not name.endswith("_bias"))
                size = LayerSize(site.num_experts, nbytes)
                layers.append(_Layer(prefixes[site.experts], site.experts, empty, {}, size, nbytes))
        return layers

    for module in dict.fromkeys(weight.module for weight in quantizer.plain_shapes):
        shapes = {weight: shape for weight, shape in quantizer.plain_shapes.items() if weight.module is module}
        plain = {weight: math.prod(shape) * quantizer.dtypes[weight.key].itemsize for weight, shape in shapes.items()}
        format = new_format or quantizer.quantization_config.format
        formats = {weight: format for weight in shapes if new_format or weight.key in quantizer.weights}
        final = plain | {weight: quantized_bytes(shapes[weight], format) for weight in formats}
        num_experts, *_ = next(iter(shapes.values()))
        empty, size = dict(module.named_parameters(recurse=False)), LayerSize(num_experts, sum(final.values()))
        arriving = final if quantizer.pre_quantized and not new_format else plain
        layers.append(_Layer(prefixes[module], module, empty, formats, size, sum(arriving.values())))
    return layers


def _sources_by_expert(
    layer: _Layer, all_sources: dict[str, list[Source]], shapes: dict[str, tuple[int, ...]]
) -> list[Source] | None:
    """Return the sources of the layer's parameters, if each has a tensor or a row for every expert, and else None.

    A damaged layer fails this too, and so is left for Transformers' loader to find fault with.
    """
    num_experts, found = layer.size.num_experts, []
    for name, parameter in layer.empty.items():
        if parameter.shape[:1] != (num_experts,) or layer.prefix + name not in all_sources:
            return None
        found += all_sources[layer.prefix + name]
    for source in found:
        (first, *others) = (shapes[key] for key in source.keys)
        if source.is_list:
            is_by_expert = others == [first] * (num_experts - 1)
        else:
            is_by_expert = not others and first[:1] == (num_experts,)
        if source.is_shared or not is_by_expert:
            return None
    return found


def _read_layer(loader: Loader, layer: _Layer, sources: list[Source], share: Share, at_once: int) -> None:
    """Give `layer` the experts of its `share`, reading so many `at_once`."""
    final: dict[str, Tensor] = {}
    for start in range(0, len(share.experts), at_once):
        experts = share.experts[start : start + at_once]
        for name, part in _read_part(loader, layer, sources, experts, share.device).items():
            if name not in final:
                final[name] = share.allocate((len(share.experts), *part.shape[1:]), part.dtype)
            final[name][start : start + len(experts)] = part
        if share.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # glibc keeps the memory of freed parts, and yet seldom reuses it.

    for name, tensor in final.items():
        setattr(layer.module, name, nn.Parameter(tensor, tensor.is_floating_point()))
    for weight, format in layer.formats.items():
        weight.set_quantized(QuantizedWeight(format, final[weight.name], final[f"{weight.name}_scales"]))
    mark_initialized(layer.module, *layer.module.parameters(recurse=False))


def _read_part(
    loader: Loader, layer: _Layer, sources: list[Source], experts: range, device: torch.device
) -> dict[str, Tensor]:
    """Return the final values of these `experts` of `layer`, by the names of its parameters."""
    module, rows = layer.module, slice(experts.start, experts.stop)
    for name, parameter in layer.empty.items():
        setattr(module, name, nn.Parameter(parameter.data[rows], False))
    chosen: dict[str, slice | None] = {}
    for source in sources:
        chosen |= dict.fromkeys(source.keys[rows]) if source.is_list else dict.fromkeys(source.keys, rows)

    if isinstance(quantizer := loader.quantizer, ExpertQuantizer):
        with quantizer.loading_part(module, layer.prefix):
            loader.load_rows(chosen, device)
    else:
        loader.load_rows(chosen, device)
    part = {name: parameter.data for name, parameter in module.named_parameters(recurse=False)}
    for name, tensor in part.items():
        if tensor.is_meta:
            raise ValueError(
                f"The checkpoint's {layer.prefix}{name} is not {tuple(layer.empty[name].shape)}, as its config says. "
                "Save or download it again."
            )

    for weight, format in layer.formats.items():
        if getattr(weight.value, "format", None) != format:
            _, part[weight.name], part[f"{weight.name}_scales"] = _rounded_again(weight, format, device)
    return part


def _rounded_again(weight: ExpertWeight, format: str, device: torch.device) -> QuantizedWeight:
    """Return `weight` in another `format`, as `quantize_experts` would round it."""
    value = weight.value.to(device)
    plain = dequantize(value, torch.bfloat16) if isinstance(value, QuantizedWeight) else value
    if fault := non_finite_fault(weight.key, plain):
        raise ValueError(fault)
    return quantize(plain, format)
