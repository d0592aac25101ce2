"""INT4, with the same bits as Kimi K2 and compressed-tensors: integers from -8 to 7, and a scale for a group of them.

codes   uint8 (E, out, in / 2), each integer plus 8, the low nibble first
scales  the bits of (E, out, ceil(in / group)) numbers: each bfloat16 in two uint8, or each float32 in an int32

`int4` is Kimi K2's, with a bfloat16 for 32 weights. The other two have float32 scales, which hold any published one.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.kernels.formats.record import Format
from hf_moe.kernels.formats.tables import divide, look_up

RUN = 32
"""Every group is a whole number of runs of this many weights."""
LARGE_GROUP = 128
LOWEST, HIGHEST = -8, 7
VALUES = tuple(map(float, range(LOWEST, HIGHEST + 1)))
SCALE_DTYPES = {torch.uint8: torch.bfloat16, torch.int32: torch.float32}
"""The dtype of the scales, by that of the integers that hold their bits."""


def group_scales(weight: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """Return each group's scale. As in compressed-tensors, its largest magnitude is 7.5 times that."""
    largest = functional.max_pool1d(weight.abs(), group, ceil_mode=True)
    return divide(largest, (HIGHEST - LOWEST) / 2).to(dtype).clamp(min=torch.finfo(dtype).smallest_normal)


def pack(integers: Tensor) -> Tensor:
    """Return the codes of a matrix of integers from -8 to 7."""
    codes = (integers - LOWEST).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def _encode(group: int, scales_dtype: torch.dtype, weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = group_scales(weight, group, torch.bfloat16).to(SCALE_DTYPES[scales_dtype])  # as an export stores them
    steps = scales.float().repeat_interleave(group, 1)[:, : weight.shape[1]]
    return pack((weight / steps).round().clamp(LOWEST, HIGHEST)), scales.view(scales_dtype)


def _decode(group: int, codes: Tensor, scales: Tensor) -> Tensor:
    runs = 2 * codes.shape[1] // RUN
    steps = scales.view(SCALE_DTYPES[scales.dtype]).float().repeat_interleave(group // RUN, 1)[:, :runs]
    return look_up(VALUES, codes & 15, codes >> 4, steps)


def _format(name: str, group: int, scales_dtype: torch.dtype, cuda_scale: str) -> Format:
    return Format(
        name=name,
        codes_dtype=torch.uint8,
        codes_per_element=2,
        scales_dtype=scales_dtype,
        block=(1, group),
        width_multiple=RUN,
        encode=partial(_encode, group, scales_dtype),
        decode=partial(_decode, group),
        cuda_decoder=f"Int4<{cuda_scale},{group}>",
        elements_per_scale=SCALE_DTYPES[scales_dtype].itemsize // scales_dtype.itemsize,
    )


INT4 = _format("int4", RUN, torch.uint8, "bf16")
INT4_G128 = _format("int4_g128", LARGE_GROUP, torch.int32, "float")
INT4_F32 = _format("int4_f32", RUN, torch.int32, "float")
