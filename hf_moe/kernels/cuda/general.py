"""Launchers for csrc/general.cuh. Each fills `out`."""

from functools import cache

import torch

from hf_moe.kernels.cuda.launch import Buffer, Kernel, Launches, ceil_div, instance

_TILE = 64


@cache
def _linear(dtype: torch.dtype) -> Kernel:
    return Kernel("general_linear", "general.cuh", instance("GeneralLinear", dtype), "5P3q4i")


@cache
def _weight_gradient(dtype: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel("general_weight_gradient", "general.cuh", instance("GeneralWeightGradient", dtype, out), "4P3i")


def linear(
    x: Buffer, weight: Buffer, strides: tuple[int, ...], bias: Buffer | None, offsets: Buffer, out: Buffer
) -> Launches:
    blocks = (ceil_div(len(x), _TILE) + len(weight)) * ceil_div(weight.shape[1], _TILE)
    return _linear(x.dtype)(x.gpu, blocks, 256, x, weight, bias, offsets, out, *strides, len(x), *weight.shape)


def weight_gradient(a: Buffer, b: Buffer, offsets: Buffer, out: Buffer) -> Launches:
    num_experts, m, n = out.shape
    blocks = num_experts * ceil_div(m, _TILE) * ceil_div(n, _TILE)
    return _weight_gradient(a.dtype, out.dtype)(a.gpu, blocks, 256, a, b, offsets, out, len(a), m, n)
