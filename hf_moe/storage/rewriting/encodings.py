"""The layouts in which checkpoints store a weight: plain, or as codes and scales under two keys."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.kernels.formats import FORMATS, fp8, mxfp4
from hf_moe.prepare.quantization.headers import TensorSpec
from hf_moe.storage.rewriting.rounding import E2M1, E4M3, grid_of, round_keeping_change

Shape = tuple[int, ...]
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


class Encoding(Protocol):
    """A layout of a stored weight. A quantized weight with an axis of experts is decoded one expert at a time."""

    @property
    def format(self) -> str | None:
        """The name of the quantized format, or None for a plain weight."""

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        """Return the tensors that hold the weight `key` of this shape, in the order that `decode` takes them."""

    def decode(self, *tensors: Tensor) -> Tensor:
        """Return the weight in float32."""

    def encode(self, before: Tensor | None, after: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors for the weight `after`, rounded so that its change from `before` is kept."""


class StoredWeight(NamedTuple):
    """One weight of a checkpoint. Its shape is the one that it has when it is decoded."""

    shape: Shape
    encoding: Encoding


@dataclass(frozen=True)
class Plain:
    """A tensor of numbers. One of integers is read as it is."""

    dtype: torch.dtype
    format: ClassVar[str | None] = None

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        return {key: TensorSpec(self.dtype, shape)}

    def decode(self, *tensors: Tensor) -> Tensor:
        (weight,) = tensors
        return weight.float() if weight.is_floating_point() else weight

    def encode(self, before: Tensor | None, after: Tensor) -> tuple[Tensor, ...]:
        if before is not None and self.dtype in (torch.bfloat16, torch.float16):
            after = round_keeping_change(before, after, grid_of(self.dtype))
        return (after.to(self.dtype),)


@dataclass(frozen=True)
class BlockFp8:
    """E4M3 values under the weight's key, and a scale for each block of 128 by 128, as Qwen3 and DeepSeek-V3 have."""

    scale_key: str
    scale_dtype: torch.dtype = torch.float32
    powers_of_two: bool = False
    """Whether the scales must be powers of two."""
    unscaled: bool = field(default=False, compare=False)
    """Whether new scales are one, so that a loader that passes over them still reads the right values."""
    format: ClassVar[str | None] = "fp8"

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        *experts, height, width = shape
        blocks = (*experts, -(-height // fp8.BLOCK), -(-width // fp8.BLOCK))
        return {key: TensorSpec(fp8.E4M3, shape), self.scale_key: TensorSpec(self.scale_dtype, blocks)}

    def decode(self, *tensors: Tensor) -> Tensor:
        values, scales = tensors
        return fp8.scaled(values, fp8.scale_values(scales))

    def encode(self, before: Tensor | None, after: Tensor, old_scales: Tensor | None = None) -> tuple[Tensor, ...]:
        largest = _largest_in_blocks(after)
        scales = self._scales(after if before is None else before, largest) if old_scales is None else old_scales
        scales = scales * fp8_doublings(scales, largest)
        values = round_keeping_change(before, after, E4M3, fp8.scaled(torch.ones_like(after), scales))
        stored = scales.to(torch.float8_e8m0fnu).view(self.scale_dtype) if self.scale_dtype in _E8M0 else scales
        return values.to(fp8.E4M3), stored.to(self.scale_dtype)

    def _scales(self, before: Tensor, largest: Tensor) -> Tensor:
        """Keep the scales of the weight `before`: if it was FP8 already, new ones would round every value again."""
        old = _largest_in_blocks(before)
        scales = old.where(old > 0, largest.where(largest > 0, 1)) / E4M3.largest
        if self.unscaled:
            return torch.ones_like(scales)
        if self.powers_of_two or self.scale_dtype in _E8M0:
            return scales.log2().ceil().exp2()
        return scales.to(self.scale_dtype).float()


@dataclass(frozen=True)
class Mxfp4Blocks:
    """MXFP4 as gpt-oss has it: KEY_blocks and KEY_scales, which hold the transpose of each expert's matrix."""

    format: ClassVar[str | None] = "mxfp4"

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        *experts, height, width = shape
        blocks = (*experts, width, height // mxfp4.BLOCK)
        return {
            f"{key}_blocks": TensorSpec(torch.uint8, (*blocks, mxfp4.BLOCK // 2)),
            f"{key}_scales": TensorSpec(torch.uint8, blocks),
        }

    def decode(self, *tensors: Tensor) -> Tensor:
        blocks, scales = tensors
        return mxfp4.MXFP4.decode(blocks.flatten(1), scales).T

    def encode(self, before: Tensor | None, after: Tensor) -> tuple[Tensor, ...]:
        codes, scales = encode_mxfp4(None if before is None else before.T, after.T)
        return codes.unflatten(1, (-1, mxfp4.BLOCK // 2)), scales


@dataclass(frozen=True)
class Mxfp4Rows:
    """MXFP4 as DeepSeek-V4 has it: two codes to an int8 under the weight's key, and the scales under another."""

    scale_key: str
    scale_dtype: torch.dtype = torch.float8_e8m0fnu
    format: ClassVar[str | None] = "mxfp4"

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        *rows, width = shape
        return {
            key: TensorSpec(torch.int8, (*rows, width // 2)),
            self.scale_key: TensorSpec(self.scale_dtype, (*rows, width // mxfp4.BLOCK)),
        }

    def decode(self, *tensors: Tensor) -> Tensor:
        return mxfp4.MXFP4.decode(*(tensor.view(torch.uint8) for tensor in tensors))

    def encode(self, before: Tensor | None, after: Tensor) -> tuple[Tensor, ...]:
        codes, scales = encode_mxfp4(before, after)
        return codes.view(torch.int8), scales.view(self.scale_dtype)


@dataclass(frozen=True)
class OwnFormat:
    """Experts as `save_pretrained` stores them after `quantize_experts`. Only hf_moe reads them, so none is written."""

    format: str
    transposed: bool
    """Whether the model has the experts as (E, in, out). The codes are (E, out, in) in either case."""

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        record, (experts, height, width) = FORMATS[self.format], shape
        shape = (experts, width, height) if self.transposed else shape
        return {
            key: TensorSpec(record.codes_dtype, record.codes_shape(shape)),
            f"{key}_scales": TensorSpec(record.scales_dtype, record.scales_shape(shape)),
        }

    def decode(self, *tensors: Tensor) -> Tensor:
        weight = FORMATS[self.format].decode(*tensors)
        return weight.T if self.transposed else weight

    def encode(self, before: Tensor | None, after: Tensor) -> tuple[Tensor, ...]:
        raise TypeError("Experts are written in hf_moe's own layout only by save_pretrained.")


def _largest_in_blocks(matrix: Tensor) -> Tensor:
    return functional.max_pool2d(matrix.abs()[None], fp8.BLOCK, ceil_mode=True)[0]


def fp8_doublings(scales: Tensor, largest: Tensor) -> Tensor:
    """Return the powers of two by which `scales` must grow to hold magnitudes up to `largest`, within half a step.

    Doubling a scale keeps the old values exact.
    """
    return (largest / (scales * (E4M3.largest + 16))).log2().ceil().clamp(min=0).exp2()


def encode_mxfp4(before: Tensor | None, after: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of a matrix whose blocks run along its rows."""
    after = after.contiguous().unflatten(1, (-1, mxfp4.BLOCK))
    before = None if before is None else before.contiguous().view(after.shape)
    # As in MXFP4.encode, a scale is the least power of two under which the block's largest rounds to 6 or less.
    exponents = torch.frexp(after.abs().amax(-1) / 7).exponent.add(127).clamp(1, 254).to(torch.uint8)
    values = round_keeping_change(before, after, E2M1, mxfp4.powers_of_two(exponents)[..., None]).flatten(1)
    # The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the codes 0 to 7. This is several times as fast as a search.
    size = values.abs()
    codes = (2 * size).minimum(size + 2).minimum(size / 2 + 4).add_(values.signbit(), alpha=8).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, exponents
