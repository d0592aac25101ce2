"""NVFP4: E2M1 values, an E4M3 scale for 16 weights, and a float32 scale for a whole published matrix.

codes   uint8 (E, out, in / 2), the low nibble first
scales  uint8 (E, out * (8 + in / 16)): a float32 multiplier and divisor for each row, and then all the E4M3 scales

ModelOpt multiplies the E4M3 scales by the matrix's, and compressed-tensors divides them by its reciprocal. The results
can differ in the last bit, so a row has a place for either, and the other is one. Each row has its own because the gate
and up projections are published with a scale each, and are one matrix here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.formats import mxfp4
from hf_moe.kernels.formats.fp8 import E4M3
from hf_moe.kernels.formats.record import Format
from hf_moe.kernels.formats.tables import divide, look_up

BLOCK = 16
LARGEST_VALUE, LARGEST_SCALE, SMALLEST_SCALE = 6.0, 448.0, 2.0**-9
_FACTOR_BYTES = 8


class Scales(NamedTuple):
    """The parts of one matrix's scales."""

    factors: Tensor
    """float32 (out, 2): each row's multiplier and divisor."""
    blocks: Tensor
    """E4M3 (out, in / 16)"""

    @classmethod
    def of(cls, blocks: Tensor, multiplier: Tensor | float = 1.0, divisor: Tensor | float = 1.0) -> "Scales":
        """Return scales whose rows all have the same factors."""
        factors = blocks.new_empty(len(blocks), 2, dtype=torch.float32)
        factors[:, 0], factors[:, 1] = multiplier, divisor
        return cls(factors, blocks)

    @classmethod
    def split(cls, stored: Tensor, height: int) -> "Scales":
        """Take apart the scales that the format stores for a matrix with so many rows."""
        factors, blocks = stored[: height * _FACTOR_BYTES].clone(), stored[height * _FACTOR_BYTES :]  # clone aligns
        return cls(factors.view(torch.float32).view(height, 2), blocks.view(E4M3).view(height, -1))

    def joined(self) -> Tensor:
        """Return the scales as the format stores them."""
        return torch.cat([part.flatten().view(torch.uint8) for part in self])

    def values(self) -> Tensor:
        """Return the float32 scale of each block."""
        multipliers, divisors = self.factors.split(1, dim=1)
        return self.blocks.float() * multipliers / divisors


def matrix_scale(largest: Tensor) -> Tensor:
    """Return the multiplier under which the largest value and the largest E4M3 scale stand for this magnitude."""
    return divide(largest.where(largest > 0, 1), LARGEST_VALUE * LARGEST_SCALE)


def block_scales(largest: Tensor, multiplier: Tensor) -> Tensor:
    """Return the E4M3 scales for blocks with these largest magnitudes."""
    return (largest / (LARGEST_VALUE * multiplier)).clamp(SMALLEST_SCALE, LARGEST_SCALE).to(E4M3)


def _encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.unflatten(1, (-1, BLOCK))
    largest = blocks.abs().amax(-1)
    multiplier = matrix_scale(largest.max())
    scales = Scales.of(block_scales(largest, multiplier), multiplier)
    return mxfp4.nearest_codes((blocks / scales.values()[..., None]).flatten(1)), scales.joined()


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return look_up(mxfp4.VALUES, codes & 15, codes >> 4, Scales.split(scales, len(codes)).values())


NVFP4 = Format(
    name="nvfp4",
    codes_dtype=torch.uint8,
    codes_per_element=2,
    scales_dtype=torch.uint8,
    block=(1, BLOCK),
    width_multiple=2 * BLOCK,
    encode=_encode,
    decode=_decode,
    cuda_decoder="Nvfp4",
    scales_before_blocks=_FACTOR_BYTES,
)
