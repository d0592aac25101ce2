"""The operations of a decoding step in Triton. Each program takes one row, and all tensors are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_moe.kernels.decoding.reference import NormForm

_FACTOR_TILE = 8192
"""The numbers of a LoRA factor that a program holds at once."""


@triton.jit
def hf_moe_rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    width: int,
    eps: float,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    row = tl.program_id(0) * width + columns
    scales = tl.load(weight + columns, columns < width).to(tl.float32) + OFFSET
    values = tl.load(x + row, columns < width, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    if ROUNDS_FIRST:
        values = values.to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + row, values * scales, columns < width)


def rms_norm(x: Tensor, weight: Tensor, eps: float, form: NormForm) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    block = triton.next_power_of_2(width)
    with torch.cuda.device_of(x):
        hf_moe_rms_norm[(x.numel() // width,)](
            x.contiguous(), weight.contiguous(), out, width, eps, *form, block, num_warps=_warps(block)
        )
    return out


@triton.jit(do_not_specialize=["heads", "angle_stride"])
def hf_moe_rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    heads: int,
    angle_stride: int,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    dtype = out.dtype.element_ty  # Triton cannot compile a tuple that holds a dtype
    row, angles = tl.program_id(0) * WIDTH, tl.program_id(0) // heads * angle_stride + columns
    turns = columns < TURNED
    own = tl.load(x + row + columns, columns < WIDTH).to(tl.float32)
    partner = tl.load(x + row + (columns + TURNED // 2) % TURNED, turns, 0.0).to(tl.float32)
    partner = tl.where(columns < TURNED // 2, -partner, partner)
    along = (own * tl.load(cos + angles, turns, 1.0).to(tl.float32)).to(dtype)
    across = (partner * tl.load(sin + angles, turns, 0.0).to(tl.float32)).to(dtype)
    tl.store(out + row + columns, along.to(tl.float32) + across.to(tl.float32), columns < WIDTH)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out, (batch, heads, _, width), turned = x.new_empty(x.shape), x.shape, cos.shape[-1]
    tensors, block = (x.contiguous(), cos.contiguous(), sin.contiguous(), out), triton.next_power_of_2(width)
    with torch.cuda.device_of(x):
        hf_moe_rotate[(batch * heads,)](
            *tensors, heads, turned if len(cos) > 1 else 0, width, turned, block, num_warps=_warps(block)
        )
    return out


@triton.jit
def hf_moe_add_low_rank(
    y: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    depth: int,
    width: int,
    scale: float,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finish `BLOCK` columns of a row. The programs of one row each compute its product with `a` for themselves."""
    ranks, row = tl.arange(0, RANKS), tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_held = (columns[:, None] < width) & (ranks[None, :] < RANK)
    second = tl.load(b + columns[:, None] * RANK + ranks[None, :], is_held, 0.0).to(tl.float32)
    base = tl.load(y + row * width + columns, columns < width).to(tl.float32)

    products = tl.zeros((RANKS, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        terms = start + tl.arange(0, BLOCK)
        is_term = terms[None, :] < depth
        first = tl.load(a + ranks[:, None] * depth + terms[None, :], (ranks[:, None] < RANK) & is_term, 0.0)
        products += first.to(tl.float32) * tl.load(x + row * depth + terms[None, :], is_term, 0.0).to(tl.float32)
    change = tl.sum(second * tl.sum(products, 1)[None, :], 1)
    tl.store(out + row * width + columns, base + change * scale, columns < width)


def add_low_rank(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    out, (rank, depth), width = y.new_empty(y.shape), a.shape, len(b)
    ranks = triton.next_power_of_2(rank)
    block = _FACTOR_TILE // max(ranks, 4)
    tensors = [tensor.contiguous() for tensor in (y, x, a, b)]
    with torch.cuda.device_of(x):
        hf_moe_add_low_rank[(x.numel() // depth, triton.cdiv(width, block))](
            *tensors, out, depth, width, float(scale), rank, ranks, block, num_warps=8
        )
    return out


def _warps(block: int) -> int:
    return min(max(block // 256, 1), 8)
