"""`QuantizedWeight`, and the reference implementation of quantizing and dequantizing one."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.formats.fp8 import FP8, FP8_CHANNEL
from hf_moe.kernels.formats.int4 import INT4, INT4_F32, INT4_G128
from hf_moe.kernels.formats.mxfp4 import MXFP4
from hf_moe.kernels.formats.nf4 import NF4
from hf_moe.kernels.formats.nvfp4 import NVFP4
from hf_moe.kernels.formats.record import PublishedLayout, Shape

FORMATS = {format.name: format for format in (NF4, MXFP4, NVFP4, INT4, INT4_G128, INT4_F32, FP8, FP8_CHANNEL)}


class QuantizedWeight(NamedTuple):
    """The weights (E, out, in) of a layer's experts, in one of the `FORMATS`."""

    format: str
    codes: Tensor
    scales: Tensor

    @property
    def shape(self) -> Shape:
        """The shape of the weights that the codes stand for."""
        num_experts, height, elements = self.codes.shape
        return num_experts, height, elements * FORMATS[self.format].codes_per_element

    def select(self, experts: slice | list[int] | Tensor) -> "QuantizedWeight":
        """Return the weights of these experts, in this order. Nothing is rounded again."""
        return QuantizedWeight(self.format, self.codes[experts], self.scales[experts])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "QuantizedWeight":
        """Return the same weights on `device`."""
        codes, scales = (tensor.to(device=device, non_blocking=non_blocking) for tensor in (self.codes, self.scales))
        return QuantizedWeight(self.format, codes, scales)

    def to_published(self, layout: PublishedLayout | None = None) -> dict[str, Tensor]:
        """Return the tensors as published checkpoints store them, each by the suffix of its key.

        Their first axis is still the experts', which a checkpoint with a key for each expert leaves out. The
        `layout` is by default the format's usual one.
        """
        layout = layout or _published_layout(self.format)
        codes, scales = layout.write(self.codes, self.scales)
        return {layout.codes_suffix: codes, layout.scales_suffix: scales}

    @classmethod
    def from_published(
        cls, format: str, tensors: dict[str, Tensor], layout: PublishedLayout | None = None
    ) -> "QuantizedWeight":
        """Return the weight whose codes and scales a published checkpoint holds. This undoes `to_published`."""
        layout = layout or _published_layout(format)
        return cls(format, *layout.read(tensors[layout.codes_suffix], tensors[layout.scales_suffix]))

    @classmethod
    def empty(cls, format: str, shape: tuple[int, ...], device: torch.device | str) -> "QuantizedWeight":
        """Allocate codes and scales for weights (E, out, in), without setting them."""
        *_, width = shape
        check_width(width, format)
        record = FORMATS[format]
        codes = torch.empty(record.codes_shape(shape), dtype=record.codes_dtype, device=device)
        return cls(format, codes, codes.new_empty(record.scales_shape(shape), dtype=record.scales_dtype))


def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Round `weight` (E, out, in) to the nearest values of `format`. One expert at a time is held in float32."""
    quantized, encode = QuantizedWeight.empty(format, weight.shape, weight.device), FORMATS[format].encode
    for expert, matrix in enumerate(() if weight.is_meta else weight.detach()):
        quantized.codes[expert], quantized.scales[expert] = encode(matrix.float().contiguous())
    return quantized


def dequantize(quantized: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return each code's value times its scale, computed in float32 and rounded to `dtype`."""
    weight, decode = quantized.codes.new_empty(quantized.shape, dtype=dtype), FORMATS[quantized.format].decode
    for expert in range(len(weight)):
        weight[expert] = decode(quantized.codes[expert], quantized.scales[expert])
    return weight


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"{format!r} is no format of quantized experts. Use one of {', '.join(map(repr, FORMATS))}.")


def check_width(width: int, format: str) -> None:
    """Raise unless `format` can hold rows of this width."""
    check_format(format)
    if width % (multiple := FORMATS[format].width_multiple):
        others = [name for name, other in FORMATS.items() if not width % other.width_multiple]
        way_out = f"Use {' or '.join(map(repr, others))}" if others else "Leave them unquantized"
        raise ValueError(
            f"{format} needs widths that are multiples of {multiple}, but the experts have {width}. {way_out}."
        )


def _published_layout(format: str) -> PublishedLayout:
    if (layout := FORMATS[format].published) is None:
        others = " or ".join(repr(name) for name, other in FORMATS.items() if other.published)
        raise ValueError(f"No published layout holds experts in {format}. Use {others}.")
    return layout
