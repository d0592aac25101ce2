"""Launches csrc/general.cuh. The arguments are those of their namesakes in `gemm`."""

from functools import cache

import torch
from torch import Tensor

from hf_moe.kernels.cuda.driver import Kernel, ceil_div, gpu_of, instance

_TILE = 64


@cache
def _linear(dtype: torch.dtype) -> Kernel:
    return Kernel("general_linear", "general.cuh", instance("GeneralLinear", dtype), "5P3q4i")


@cache
def _weight_gradient(dtype: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel("general_weight_gradient", "general.cuh", instance("GeneralWeightGradient", dtype, out), "4P3i")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor) -> Tensor:
    blocks = (ceil_div(len(x), _TILE) + len(weight)) * ceil_div(weight.shape[1], _TILE)
    _linear(x.dtype)(gpu_of(x), blocks, 256, x, weight, bias, offsets, out, *weight.stride(), len(x), *weight.shape)
    return out


def weight_gradient(a: Tensor, b: Tensor, offsets: Tensor, out: Tensor) -> Tensor:
    num_experts, m, n = out.shape
    blocks = num_experts * ceil_div(m, _TILE) * ceil_div(n, _TILE)
    _weight_gradient(a.dtype, out.dtype)(gpu_of(a), blocks, 256, a, b, offsets, out, len(a), m, n)
    return out
