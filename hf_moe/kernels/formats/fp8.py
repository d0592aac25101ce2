"""FP8: E4M3 values, with a scale for 128 by 128 weights as in Qwen3 and DeepSeek, or for each row, called a channel.

codes   int8 (E, out, in), the bits of an E4M3
scales  int32 (E, ceil(out / 128), ceil(in / 128)) or (E, out, 1), the bits of a float32
"""

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.kernels.formats.mxfp4 import powers_of_two
from hf_moe.kernels.formats.record import Format, PublishedLayout
from hf_moe.kernels.formats.tables import divide

BLOCK = 128
E4M3 = torch.float8_e4m3fn
_ANY_WIDTH = 2**30


def scale_values(scales: Tensor) -> Tensor:
    """Return published scales in float32. Some checkpoints store powers of two as E8M0 exponents in uint8."""
    return powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()


def scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Return a matrix of E4M3 `values` times the float32 `scales` of its blocks, in float32."""
    return values.float() * _for_each_weight(scales, values.shape)


def _encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    largest = functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True).squeeze(0)
    scales = largest.where(largest > 0, 1) / torch.finfo(E4M3).max
    return (weight / _for_each_weight(scales, weight.shape)).to(E4M3).view(torch.int8), scales.view(torch.int32)


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return scaled(codes.view(E4M3), scales.view(torch.float32))


def _for_each_weight(scales: Tensor, shape: torch.Size) -> Tensor:
    height, width = shape
    return scales.repeat_interleave(BLOCK, 0)[:height].repeat_interleave(BLOCK, 1)[:, :width]


def _encode_channels(weight: Tensor) -> tuple[Tensor, Tensor]:
    largest = weight.abs().amax(1, keepdim=True)
    scales = divide(largest.where(largest > 0, 1), torch.finfo(E4M3).max)
    return (weight / scales).to(E4M3).view(torch.int8), scales.view(torch.int32)


def _decode_channels(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(E4M3).float() * scales.view(torch.float32)


LAYOUT = PublishedLayout(
    config={
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    },
    codes_suffix="",
    scales_suffix="_scale_inv",
    codes_dtype="F8_E4M3",
    scales_dtypes=("F32", "BF16", "F16", "F8_E8M0", "U8"),
    codes_extra_axes=0,
    for_transposed=None,
    write=lambda codes, scales: (codes.view(E4M3), scales.view(torch.float32)),
    read=lambda values, scales: (values.view(torch.int8), scale_values(scales).view(torch.int32)),
)

FP8 = Format(
    name="fp8",
    codes_dtype=torch.int8,
    codes_per_element=1,
    scales_dtype=torch.int32,
    block=(BLOCK, BLOCK),
    width_multiple=32,
    encode=_encode,
    decode=_decode,
    cuda_decoder="BlockFp8",
    published=LAYOUT,
)

FP8_CHANNEL = FP8._replace(
    name="fp8_channel",
    block=(1, _ANY_WIDTH),
    encode=_encode_channels,
    decode=_decode_channels,
    cuda_decoder="ChannelFp8",
    published=None,
)
