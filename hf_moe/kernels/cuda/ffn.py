"""The fused experts as sequences of launches. The experts come in the 16-bit dtype of the products; x and dy in any."""

from functools import lru_cache

import torch
from torch import Tensor

from hf_moe.kernels.cuda import routing, rows, tiles
from hf_moe.kernels.cuda.gemm import Gemms, dot_parts, saved_width
from hf_moe.kernels.cuda.launch import Buffer, Launches, Workspace, aligned, submit
from hf_moe.kernels.cuda.routing import PlanAddresses


def forward(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    backend: str,
    save: bool,
) -> list[Tensor]:
    """Return the output, followed, if `save`, by the plan and the pre-activation."""
    num_experts, hidden, inner = down.shape
    gathered = tiles.gathers(backend, up.shape[1])
    plan, histograms = routing.empty_plan(index, num_experts), routing.empty_histograms(index, num_experts)
    out, h = torch.empty_like(x), empty_saved(index, up, down) if save else None
    workspace = _forward_workspace(index.numel(), hidden, inner, up.dtype)
    operands = map(aligned, (x.to(up.dtype) if gathered else x, up, down, up_bias, down_bias))
    settings = (workspace, workspace.allocate(x), activation, backend, gathered)
    submit(_forward, index, weights, *operands, histograms, plan, h, out, *settings)
    return [out] if h is None else [out, plan, h]


def backward(
    dy: Tensor,
    x: Tensor | None,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    plan: Tensor,
    h: Tensor,
    activation: str,
    backend: str,
    wanted: list[int],
) -> list[Tensor]:
    """Return the wanted gradients of x, weights, up, down, up_bias and down_bias. Only that of up needs `x`.

    `wanted` has the bytes per number of each: 4 for float32, 2 for the dtype of the experts, 0 to leave it out.
    """
    gradients, gathered = empty_gradients(dy, weights, up, down, wanted), tiles.gathers(backend, up.shape[1])
    if gathered:
        dy, x = dy.to(up.dtype), None if x is None else x.to(up.dtype)
    workspace = _backward_workspace(weights.numel(), *down.shape, up.shape[1], up.dtype, gathered)
    operands = map(aligned, (dy, x, up, down, down_bias))
    settings = (workspace, workspace.allocate(dy), activation, backend, gathered)
    submit(_backward, weights, *operands, plan, h, *settings, *gradients)
    return [gradient for gradient in gradients if gradient is not None]


def empty_saved(index: Tensor, up: Tensor, down: Tensor) -> Tensor:
    inner = down.shape[2]
    return up.new_empty((index.numel(), saved_width(inner, up.shape[1] // inner)))


def empty_gradients(dy: Tensor, weights: Tensor, up: Tensor, down: Tensor, wanted: list[int]) -> list[Tensor | None]:
    shapes = (dy.shape, weights.shape, up.shape, down.shape, up.shape[:2], down.shape[:2])
    return [
        (weights if itemsize == 4 else up).new_empty(shape) if itemsize else None
        for shape, itemsize in zip(shapes, wanted, strict=True)
    ]


@lru_cache(maxsize=1024)
def _forward_workspace(size: int, hidden: int, inner: int, dtype: torch.dtype) -> Workspace:
    return Workspace(((size, inner), dtype), ((size, hidden), dtype))


def _forward(
    index: Buffer,
    weights: Buffer,
    x: Buffer,
    up: Buffer,
    down: Buffer,
    up_bias: Buffer | None,
    down_bias: Buffer | None,
    histograms: Buffer | None,
    flat_plan: Buffer,
    h: Buffer | None,
    out: Buffer,
    workspace: Workspace,
    memory: Buffer,
    activation: str,
    backend: str,
    gathered: bool,
) -> Launches:
    (a, y), k = workspace.cut(memory), weights.shape[1]
    plan = PlanAddresses.of(flat_plan, len(a), len(up))
    gemms = Gemms(backend, plan, len(a), len(up), gathered)
    yield from routing.rank(index, histograms, flat_plan, "Sort", len(up))
    if not gathered:
        yield from rows.scatter(x, plan.rows, k, y)  # where the results will lie, once it has served
    yield from gemms.up(x if gathered else y, up, up_bias, activation, a, h)
    yield from gemms.linear(a, down, down_bias, y, transposed=False)
    yield from rows.gather(y, plan.rows, weights, k, out)


@lru_cache(maxsize=1024)
def _backward_workspace(
    size: int, num_experts: int, hidden: int, inner: int, wide: int, dtype: torch.dtype, gathered: bool
) -> Workspace:
    def splits_of(m: int, n: int) -> tuple[tuple[int, ...], torch.dtype]:
        splits = tiles.splits(num_experts, m, n)
        return (num_experts * splits if splits > 1 else 0, m, n), torch.float32

    widths = (wide, inner, hidden) if gathered else (wide, inner, hidden, hidden, hidden)
    dots = (dot_parts(inner), size), torch.float32
    return Workspace(splits_of(wide, hidden), splits_of(hidden, inner), dots, *[((size, n), dtype) for n in widths])


def _backward(
    weights: Buffer,
    dy: Buffer,
    x: Buffer | None,
    up: Buffer,
    down: Buffer,
    down_bias: Buffer | None,
    flat_plan: Buffer,
    h: Buffer,
    workspace: Workspace,
    memory: Buffer,
    activation: str,
    backend: str,
    gathered: bool,
    *gradients: Buffer | None,
) -> Launches:
    dx, d_weights, d_up, d_down, d_up_bias, d_down_bias = gradients
    (up_splits, down_splits, dots, dh, scaled, dx_rows, *copies), k = workspace.cut(memory), weights.shape[1]
    plan = PlanAddresses.of(flat_plan, len(dh), len(up))
    gemms = Gemms(backend, plan, len(dh), len(up), gathered)
    x_rows, dy_rows = copies or (x, dy)
    for tokens, copy in zip((x, dy), copies, strict=False):
        if tokens is not None:
            yield from rows.scatter(tokens, plan.rows, k, copy)

    yield from gemms.down_gradient(dy_rows, down, h, weights, activation, scaled, dh, dots)
    # The other three GEMMs need only that one, so each starts wherever the one before it leaves room.
    if d_down is not None:
        yield from gemms.weight_gradient(dy_rows, scaled, down_splits if len(down_splits) else d_down, flipped=False)
    if dx is not None:
        yield from gemms.linear(dh, up, None, dx_rows, transposed=True, independent=d_down is not None)
    if d_up is not None and x_rows is not None:
        yield from gemms.weight_gradient(
            x_rows,
            dh,
            up_splits if len(up_splits) else d_up,
            flipped=True,
            independent=d_down is not None or dx is not None,
        )

    for splits, gradient in ((up_splits, d_up), (down_splits, d_down)):
        if gradient is not None and len(splits):
            yield from rows.sum_splits(splits, gradient)
    if d_up_bias is not None:
        yield from rows.sum_rows(dh, plan.offsets, d_up_bias)
    if dx is not None:
        yield from rows.gather(dx_rows, plan.rows, None, k, dx)
    if d_down_bias is not None:
        yield from rows.sum_tokens(dy, plan, weights, d_down_bias)
    if d_weights is not None:
        yield from rows.routing_gradient(dots, plan, len(up), dy, down_bias, d_weights)
