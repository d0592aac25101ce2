"""MXFP4, with the same bits as gpt-oss: E2M1 values, and a power of two as the scale for 32 weights.

codes   uint8 (E, out, in / 2), the low nibble first
scales  uint8 (E, out, in / 32), an exponent plus 127 (E8M0)
"""

import torch
from torch import Tensor

from hf_moe.kernels.formats.record import Format, PublishedLayout
from hf_moe.kernels.formats.tables import look_up, nearest

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES = (*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES))


def powers_of_two(exponents: Tensor) -> Tensor:
    """Return the float32 values of E8M0 scales that are held as uint8."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)  # the least, 2^-127, is subnormal


def nearest_codes(values: Tensor) -> Tensor:
    """Round a matrix to E2M1, with ties to even. Return its codes, two to a byte and the low nibble first."""
    magnitudes = values.abs()
    down, up = nearest(magnitudes, MAGNITUDES), nearest(magnitudes, MAGNITUDES, ties_up=True)
    codes = down.where(down % 2 == 0, up) | values.signbit().to(torch.uint8) << 3
    return codes[:, ::2] | codes[:, 1::2] << 4


def _encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.unflatten(1, (-1, BLOCK))
    # The scale is the least power of two under which the block's largest magnitude rounds to 6 or less.
    scales = (torch.frexp(blocks.abs().amax(-1) / 7).exponent + 127).clamp(1, 254).to(torch.uint8)
    return nearest_codes((blocks / powers_of_two(scales)[..., None]).flatten(1)), scales


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return look_up(VALUES, codes & 15, codes >> 4, powers_of_two(scales))


DEEPSEEK_V4_LAYOUT = PublishedLayout(
    config={"quant_method": "fp8", "expert_dtype": "fp4", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    codes_suffix="",
    scales_suffix="_scale_inv",
    codes_dtype="I8",
    scales_dtypes=("F8_E8M0", "U8"),
    codes_extra_axes=0,
    for_transposed=False,
    write=lambda codes, scales: (codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)),
    read=lambda codes, scales: (codes.view(torch.uint8), scales.view(torch.uint8)),
)
"""The experts of a checkpoint whose other weights are in block FP8."""

MXFP4 = Format(
    name="mxfp4",
    codes_dtype=torch.uint8,
    codes_per_element=2,
    scales_dtype=torch.uint8,
    block=(1, BLOCK),
    width_multiple=BLOCK,
    encode=_encode,
    decode=_decode,
    cuda_decoder="Mxfp4",
    published=PublishedLayout(
        config={"quant_method": "mxfp4"},
        codes_suffix="_blocks",
        scales_suffix="_scales",
        codes_dtype="U8",
        scales_dtypes=("U8",),
        codes_extra_axes=1,  # each block's 16 bytes have an axis of their own
        for_transposed=True,
        write=lambda codes, scales: (codes.unflatten(-1, (-1, BLOCK // 2)), scales),
        read=lambda blocks, scales: (blocks.flatten(-2), scales),
    ),
    other_layouts=(DEEPSEEK_V4_LAYOUT,),
)
