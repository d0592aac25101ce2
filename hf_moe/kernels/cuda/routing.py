"""Launches csrc/router.cuh and csrc/sort.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.runtime.driver import SMALL_SHARED_BYTES, Geometry
from hf_moe.kernels.runtime.launch import Buffer, Launches, ceil_div, instance, launch
from hf_moe.kernels.runtime.params import Pointer
from hf_moe.kernels.runtime.routine import submit

MAX_SORTED_EXPERTS = 4096  # three counters for each must fit in shared memory
_SHARED_WORDS = SMALL_SHARED_BYTES // 4
_SORTING_BLOCKS = 64
_RECOUNT_UP_TO = 32768  # assignments that every block can count for itself, sooner than a launch could for all


class PlanAddresses(NamedTuple):
    """The addresses of the arrays in a flat plan of `size` rows.

    Beside `Plan`'s `offsets` and `rows`, they are each row's routing weight and token, and the experts sorted by load.
    The plan of a dense layer has one expert, and no arrays.
    """

    size: int
    num_experts: int
    offsets: Pointer | None
    weights: Pointer | None = None
    rows: Pointer | None = None
    tokens: Pointer | None = None
    busiest: Pointer | None = None

    @classmethod
    def of(cls, plan: Buffer, size: int) -> "PlanAddresses":
        num_experts = (len(plan) - 3 * size) // 2
        starts = (0, size, 2 * size, 3 * size, 3 * size + num_experts + 1)
        weights, rows, tokens, offsets, busiest = (plan.address.ahead(4 * start) for start in starts)
        return cls(size, num_experts, offsets, weights, rows, tokens, busiest)


def plan_length(size: int, num_experts: int) -> int:
    return 3 * size + 2 * num_experts + 1


def empty_plan(index: Tensor, num_experts: int) -> Tensor:
    return index.new_empty(plan_length(index.numel(), num_experts), dtype=torch.int32)


def sort(index: Tensor, num_experts: int) -> Tensor:
    """Return the flat plan that `PlanAddresses` describes, with each row's assignment in place of its weight."""
    submit(rank, "Sort", index, None, plan := empty_plan(index, num_experts), num_experts)
    return plan


def drop(index: Tensor, num_experts: int, capacity: int, device_capacity: Tensor | None, by_choice: bool) -> Tensor:
    submit(rank, "Drop", index, None, out := torch.empty_like(index), num_experts, capacity, device_capacity, by_choice)
    return out


def rank(
    kernel: str,
    index: Buffer,
    weights: Buffer | None,
    out: Buffer,
    num_experts: int,
    capacity: int = 0,
    device_capacity: Buffer | None = None,
    by_choice: bool = False,
) -> Launches:
    """Find each assignment's place at its expert. The `kernel` "Sort" makes a plan of that, and "Drop" an index."""
    size, buckets = index.size or 1, num_experts + 1
    warps = min(32, _SHARED_WORDS // buckets - 2)
    span = 32 * warps * ceil_div(size, _SORTING_BLOCKS * 32 * warps)
    blocks = ceil_div(size, span)
    histograms = index.new(blocks, buckets, dtype=torch.int32) if size > _RECOUNT_UP_TO else None
    for name, geometry in {
        "Count": Geometry(0 if histograms is None else blocks, 32 * warps, shared_bytes=4 * buckets),
        kernel: Geometry(blocks, 32 * warps, shared_bytes=4 * (2 + warps) * buckets),
    }.items():
        yield from launch(
            "sort.cuh",
            instance(name, index.dtype),
            geometry,
            index=index, weights=weights, histograms=histograms, out=out, capacity=device_capacity,
            fixed_capacity=capacity, tokens=len(index), top_k=index.shape[1], experts=num_experts, span=span,
            by_choice=by_choice,
        )  # fmt: skip


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    submit(_logits, x, weight, bias, out := x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32))
    return out


def _logits(x: Buffer, weight: Buffer, bias: Buffer | None, out: Buffer) -> Launches:
    kernel, geometry = instance("Logits", x.dtype, weight.dtype), Geometry(ceil_div(out.size, 4), 128)
    sizes = {"tokens": len(x), "experts": len(weight), "width": x.shape[1]}
    return launch("router.cuh", kernel, geometry, x=x, weight=weight, bias=bias, out=out, **sizes)


def top_k(
    logits: Tensor, k: int, normalize: bool, mask: Tensor | None, forced: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, num_experts = logits.shape
    width = 2 * num_experts + 3
    warps = _warps(width)
    blocks = 1 if tokens <= 4 * warps else min(ceil_div(tokens, warps), 256)
    index, weights = logits.new_empty((tokens, k), dtype=torch.int64), logits.new_empty((tokens, k))
    totals = logits.new_empty(width if blocks == 1 else (blocks, width))
    submit(_top_k, logits, mask, forced, index, weights, totals, normalize)
    return index, weights, totals if blocks == 1 else totals.sum(0)


def _warps(totals: int) -> int:
    return min(16, _SHARED_WORDS // totals)


def _top_k(
    logits: Buffer,
    mask: Buffer | None,
    forced: Buffer | None,
    index: Buffer,
    weights: Buffer,
    totals: Buffer,
    normalize: bool,
) -> Launches:
    """Launch the router's top-k, with one block for each row of `totals`."""
    width = totals.shape[-1]
    return launch(
        "router.cuh",
        "TopK",
        Geometry(totals.size // width, 32 * _warps(width), shared_bytes=4 * _warps(width) * width),
        logits=logits, mask=mask, forced=forced, index=index, weights=weights, totals=totals,
        tokens=len(logits), experts=logits.shape[1], top_k=index.shape[1], normalize=normalize,
    )  # fmt: skip


def highest(scores: Tensor, k: int) -> Tensor:
    submit(_highest, scores, index := empty_index(scores, k))
    return index


def empty_index(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64)


def _highest(scores: Buffer, index: Buffer) -> Launches:
    experts, top_k = scores.shape[-1], index.shape[-1]
    sizes = {"tokens": index.size // top_k, "experts": experts, "top_k": top_k}
    return launch("router.cuh", "Highest", Geometry(ceil_div(sizes["tokens"], 8)), scores=scores, index=index, **sizes)


def top_k_gradient(
    logits: Tensor, index: Tensor, d_weights: Tensor | None, d_totals: Tensor | None, normalize: bool
) -> Tensor:
    submit(_top_k_gradient, logits, index, d_weights, d_totals, d_logits := torch.empty_like(logits), normalize)
    return d_logits


def _top_k_gradient(
    logits: Buffer, index: Buffer, d_weights: Buffer | None, d_totals: Buffer | None, d_logits: Buffer, normalize: bool
) -> Launches:
    return launch(
        "router.cuh",
        "TopKGradient",
        Geometry(ceil_div(len(logits), 8)),
        logits=logits, index=index, d_weights=d_weights, d_totals=d_totals, d_logits=d_logits,
        tokens=len(logits), experts=logits.shape[1], top_k=index.shape[1], normalize=normalize,
    )  # fmt: skip
