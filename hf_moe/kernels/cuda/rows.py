"""Launches csrc/rows.cuh."""

from functools import cache

from torch import Tensor

from hf_moe.kernels.cuda.driver import Kernel, aligned, ceil_div, gpu_of, instance
from hf_moe.kernels.cuda.routing import PlanAddresses

_KERNELS = {
    "scatter": ("Scatter", "4P3i"),
    "gather": ("Gather", "4P3i"),
    "sum_rows": ("SumRows", "6P2i"),
    "routing_gradient": ("RoutingGradient", "7P4i"),
}


@cache
def _kernel(name: str, *arguments: object) -> Kernel:
    template, layout = _KERNELS[name]
    return Kernel(name, "rows.cuh", instance(template, *arguments), layout)


def _vector(width: int) -> int:
    return 1 if width % 8 else 8


def scatter(x: Tensor, order: Tensor, rows: Tensor) -> Tensor:
    size, width = len(order), x.shape[1]
    x, out, vector = aligned(x), x.new_empty((size, width)), _vector(width)
    fields = (x, order, rows, out, size, rows.shape[1], width)
    _kernel("scatter", x.dtype, vector)(gpu_of(x), ceil_div(size * width, 256 * vector), 256, *fields)
    return out


def gather(y: Tensor, rows: Tensor | int, weights: Tensor | None, k: int, out: Tensor) -> Tensor:
    tokens, width = out.shape
    vector = _vector(width)
    fields = (aligned(y), rows, weights, out, tokens, k, width)
    _kernel("gather", y.dtype, out.dtype, vector)(gpu_of(y), ceil_div(tokens * width, 256 * vector), 256, *fields)
    return out


def sum_rows(y: Tensor, offsets: Tensor | int, out: Tensor) -> Tensor:
    """Fill `out` (E, width) with the sum of each expert's rows of `y`."""
    return _sum(y, len(y), offsets, None, None, None, out)


def sum_tokens(y: Tensor, plan: PlanAddresses, weights: Tensor, out: Tensor) -> Tensor:
    """Fill `out` (E, width) with the weighted sum of each expert's tokens of `y`."""
    return _sum(y, weights.numel(), plan.offsets, plan.order, plan.tokens, weights, out)


def _sum(
    y: Tensor, size: int, offsets: Tensor | int, order: int | None, tokens: int | None, weights: Tensor | None, out: Tensor
) -> Tensor:
    num_experts, width = out.shape
    kernel = _kernel("sum_rows", y.dtype, out.dtype, _vector(width), weights is not None)
    blocks = num_experts * ceil_div(width, 8 * _vector(width))
    kernel(gpu_of(y), blocks, 512, aligned(y), offsets, order, tokens, weights, out, size, width)
    return out


def routing_gradient(
    dots: Tensor, plan: PlanAddresses, num_experts: int, dy: Tensor, bias: Tensor | None, out: Tensor
) -> Tensor:
    parts, size = dots.shape
    fields = (dots, plan.offsets, plan.order, plan.tokens, dy, bias, out, size, parts, num_experts, dy.shape[1])
    _kernel("routing_gradient", dy.dtype)(gpu_of(dy), ceil_div(size, 32), 256, *fields)
    return out
