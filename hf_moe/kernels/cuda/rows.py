"""Launchers for csrc/rows.cuh. Each fills `out`."""

from functools import cache

from hf_moe.kernels.cuda.launch import Buffer, Kernel, Launches, ceil_div, instance
from hf_moe.kernels.cuda.program import Pointer
from hf_moe.kernels.cuda.routing import PlanAddresses

_KERNELS = {
    "scatter": ("Scatter", "3P3i"),
    "gather": ("Gather", "4P3i"),
    "sum_splits": ("SumSplits", "2P3i"),
    "sum_rows": ("SumRows", "6P2i"),
    "routing_gradient": ("RoutingGradient", "7P4i"),
}


@cache
def _kernel(name: str, *arguments: object) -> Kernel:
    template, layout = _KERNELS[name]
    return Kernel(name, "rows.cuh", instance(template, *arguments), layout)


def _vector(tensor: Buffer) -> int:
    return 1 if tensor.shape[1] % 8 else 8


def scatter(x: Buffer, rows: Buffer | Pointer | None, k: int, out: Buffer) -> Launches:
    kernel, blocks = _kernel("scatter", x.dtype, out.dtype, _vector(x)), ceil_div(x.size, 256 * _vector(x))
    return kernel(x.gpu, blocks, 256, x, rows, out, len(x), k, x.shape[1])


def gather(y: Buffer, rows: Buffer | Pointer | None, weights: Buffer | None, k: int, out: Buffer) -> Launches:
    kernel, blocks = _kernel("gather", y.dtype, out.dtype, _vector(y)), ceil_div(out.size, 256 * _vector(y))
    return kernel(y.gpu, blocks, 256, y, rows, weights, out, len(out), k, y.shape[1])


def sum_splits(results: Buffer, out: Buffer) -> Launches:
    fields = (results, out, len(out), len(results) // len(out), out.size // len(out))
    return _kernel("sum_splits", out.dtype)(out.gpu, ceil_div(out.size, 256 * 8), 256, *fields)


def sum_rows(y: Buffer, offsets: Buffer | Pointer, out: Buffer) -> Launches:
    """The sum of each expert's rows of `y`."""
    return _sum(y, len(y), (offsets, None, None), None, out)


def sum_tokens(y: Buffer, plan: PlanAddresses, weights: Buffer, out: Buffer) -> Launches:
    """The weighted sum of each expert's tokens of `y`."""
    return _sum(y, weights.size, (plan.offsets, plan.order, plan.tokens), weights, out)


def _sum(y: Buffer, size: int, plan: tuple[object, ...], weights: Buffer | None, out: Buffer) -> Launches:
    num_experts, width = out.shape
    kernel = _kernel("sum_rows", y.dtype, out.dtype, _vector(y), weights is not None)
    return kernel(y.gpu, num_experts * ceil_div(width, 8 * _vector(y)), 512, y, *plan, weights, out, size, width)


def routing_gradient(
    dots: Buffer, plan: PlanAddresses, num_experts: int, dy: Buffer, bias: Buffer | None, out: Buffer
) -> Launches:
    parts, size = dots.shape
    kernel = _kernel("routing_gradient", dy.dtype, (dy if bias is None else bias).dtype)
    fields = (dots, plan.offsets, plan.order, plan.tokens, dy, bias, out, size, parts, num_experts, dy.shape[1])
    return kernel(dy.gpu, ceil_div(size, 32), 256, *fields)
