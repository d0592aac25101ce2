"""Launches csrc/few_tokens.cuh: the experts for generation."""

from functools import cache

import torch
from torch import Tensor

from hf_moe.kernels.cuda import rows
from hf_moe.kernels.cuda.launch import (
    C_ACTIVATIONS,
    Buffer,
    Kernel,
    Launches,
    Workspace,
    aligned,
    ceil_div,
    instance,
    submit,
)

_THREADS, _COLUMNS, _GROUP = 256, 16, 16


def suits(tokens: int, k: int, num_experts: int) -> bool:
    """Whether the kernel can take this many assignments, and will seldom have to read an expert twice."""
    return tokens * k <= _THREADS and (tokens <= _GROUP or tokens * k <= _GROUP // 2 * num_experts)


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
    workspace, out = _workspace(index.numel(), *down.shape[1:], dtype), torch.empty_like(x)
    experts = (aligned(up), aligned(down), up_bias, down_bias)
    submit(_ffn, aligned(x), index, weights, *experts, activation, workspace, workspace.allocate(x), out)
    return out


@cache
def _kernel(*arguments: object) -> Kernel:
    return Kernel("few_tokens", "few_tokens.cuh", instance("FewTokens", *arguments), "6P5i")


@cache
def _workspace(size: int, hidden: int, inner: int, dtype: torch.dtype) -> Workspace:
    return Workspace(((size, inner), dtype), ((size, hidden), dtype), ((size,), torch.int32))


def _ffn(
    x: Buffer,
    index: Buffer,
    weights: Buffer,
    up: Buffer,
    down: Buffer,
    up_bias: Buffer | None,
    down_bias: Buffer | None,
    activation: str,
    workspace: Workspace,
    memory: Buffer,
    out: Buffer,
) -> Launches:
    a, y, kept = workspace.cut(memory)

    def project(
        x: Buffer, k: int, weight: Buffer, bias: Buffer | None, activation: str | None, out: Buffer
    ) -> Launches:
        size, n = out.shape
        kernel = _kernel(out.dtype, x.dtype, weight.dtype, index.dtype, C_ACTIVATIONS[activation], weight.shape[1] > n)
        fields = (x, weight, bias, index, out, kept, size, k, len(weight), n, x.shape[1])
        return kernel(x.gpu, ceil_div(n, _COLUMNS), _THREADS, *fields, layers=size)

    yield from project(x, index.shape[1], up, up_bias, activation, a)
    yield from project(a, 1, down, down_bias, None, y)
    yield from rows.gather(y, kept, weights, index.shape[1], out)
