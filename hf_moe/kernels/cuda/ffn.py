"""The fused experts as sequences of launches: four forward, and at most eight backward."""

import torch
from torch import Tensor

from hf_moe.kernels.cuda import routing, rows
from hf_moe.kernels.cuda.driver import aligned, gpu_of
from hf_moe.kernels.cuda.gemm import Gemms, saved_width
from hf_moe.kernels.cuda.routing import PlanAddresses


def empty_saved(index: Tensor, up: Tensor, down: Tensor) -> Tensor:
    inner = down.shape[2]
    return up.new_empty((index.numel(), saved_width(inner, up.shape[1] // inner)))


def forward(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    dtype: torch.dtype,
    backend: str,
    save: bool,
) -> list[Tensor]:
    """Return the output in `dtype`, followed, if `save`, by the plan and the pre-activation."""
    (tokens, k), (num_experts, hidden, inner) = index.shape, down.shape
    size = tokens * k
    x, up, down, up_bias, down_bias = [t if t is None else aligned(t) for t in (x, up, down, up_bias, down_bias)]
    flat_plan = routing.sort(index, num_experts)
    plan = PlanAddresses.of(flat_plan, size, num_experts)
    gemms = Gemms(gpu_of(x), backend, plan, size, num_experts)

    a, h = x.new_empty((size, inner)), empty_saved(index, up, down) if save else None
    gemms.up(x, up, up_bias, activation, a, h)
    y = gemms.linear(a, down, down_bias, x.new_empty((size, hidden)), transposed=False)
    out = rows.gather(y, plan.rows, weights, k, x.new_empty(x.shape, dtype=dtype))
    return [out] if h is None else [out, flat_plan, h]


def backward(
    dy: Tensor,
    x: Tensor | None,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    flat_plan: Tensor,
    h: Tensor,
    activation: str,
    backend: str,
    wanted: list[int],
) -> list[Tensor]:
    """Return the wanted gradients of x, weights, up, down, up_bias and down_bias.

    `wanted` has the bytes per number of each: 4 for float32, 2 for the dtype of `dy`, 0 to leave it out.
    """
    (tokens, k), (num_experts, hidden, inner) = weights.shape, down.shape
    size, wide = tokens * k, up.shape[1]
    dy, x, up, down, down_bias = [t if t is None else aligned(t) for t in (dy, x, up, down, down_bias)]
    plan = PlanAddresses.of(flat_plan, size, num_experts)
    gemms = Gemms(gpu_of(dy), backend, plan, size, num_experts)
    gradients = empty_gradients(dy, weights, up, down, wanted)
    dx, d_weights, d_up, d_down, d_up_bias, d_down_bias = gradients

    dh, scaled = dy.new_empty((size, wide)), dy.new_empty((size, inner))
    dots = gemms.down_gradient(dy, down, h, weights, activation, scaled, dh)
    # The other three GEMMs need only that one, so each starts wherever the one before it leaves room.
    if d_down is not None:
        gemms.weight_gradient(dy, scaled, d_down, flipped=False)
    if dx is not None:
        dx_rows = dy.new_empty((size, hidden))
        gemms.linear(dh, up, None, dx_rows, transposed=True, independent=d_down is not None)
    if d_up is not None and x is not None:
        gemms.weight_gradient(x, dh, d_up, flipped=True, independent=d_down is not None or dx is not None)

    if d_up_bias is not None:
        rows.sum_rows(dh, plan.offsets, d_up_bias)
    if dx is not None:
        rows.gather(dx_rows, plan.rows, None, k, dx)
    if d_down_bias is not None:
        rows.sum_tokens(dy, plan, weights, d_down_bias)
    if d_weights is not None:
        rows.routing_gradient(dots, plan, num_experts, dy, down_bias, d_weights)
    return [gradient for gradient in gradients if gradient is not None]


def empty_gradients(dy: Tensor, weights: Tensor, up: Tensor, down: Tensor, wanted: list[int]) -> list[Tensor | None]:
    shapes = (dy.shape, weights.shape, up.shape, down.shape, up.shape[:2], down.shape[:2])
    return [
        (weights if itemsize == 4 else dy).new_empty(shape) if itemsize else None
        for shape, itemsize in zip(shapes, wanted, strict=True)
    ]
