"""Launches csrc/few_tokens.cuh: the experts for generation."""

from functools import cache

import torch
from torch import Tensor

from hf_moe.kernels.cuda import rows
from hf_moe.kernels.cuda.driver import C_ACTIVATIONS, Kernel, aligned, ceil_div, gpu_of, instance

_THREADS, _COLUMNS, _GROUP = 256, 16, 16


def suits(tokens: int, k: int, num_experts: int) -> bool:
    """Whether the kernel can take this many assignments, and will seldom have to read an expert twice."""
    return tokens * k <= _THREADS and (tokens <= _GROUP or tokens * k <= _GROUP // 2 * num_experts)


@cache
def _kernel(*arguments: object) -> Kernel:
    return Kernel("few_tokens", "few_tokens.cuh", instance("FewTokens", *arguments), "6P5i")


def ffn(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    dtype: torch.dtype,
) -> Tensor:
    """Multiply in `dtype`, whatever `x` and the experts are stored as."""
    on, (tokens, k), (num_experts, hidden, inner) = gpu_of(x), index.shape, down.shape
    size = tokens * k
    a, y = x.new_empty((size, inner), dtype=dtype), x.new_empty((size, hidden), dtype=dtype)
    kept = x.new_empty(size, dtype=torch.int32)

    kernel = _kernel(dtype, x.dtype, up.dtype, index.dtype, C_ACTIVATIONS[activation], up.shape[1] != inner)
    fields = (aligned(x), aligned(up), up_bias, index, a, kept, size, k, num_experts, inner, hidden)
    kernel(on, ceil_div(inner, _COLUMNS), _THREADS, *fields, layers=size)
    kernel = _kernel(dtype, dtype, down.dtype, index.dtype, C_ACTIVATIONS[None], False)
    fields = (a, aligned(down), down_bias, index, y, kept, size, 1, num_experts, hidden, inner)
    kernel(on, ceil_div(hidden, _COLUMNS), _THREADS, *fields, layers=size)
    return rows.gather(y, kept, weights, k, x.new_empty(x.shape))
