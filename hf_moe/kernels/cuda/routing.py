"""Launches csrc/router.cuh and csrc/sort.cuh."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.cuda.driver import SMALL_SHARED_BYTES
from hf_moe.kernels.cuda.launch import Buffer, Kernel, Launches, aligned, ceil_div, instance, submit
from hf_moe.kernels.cuda.program import Pointer

MAX_EXPERTS = 4096  # three counters for each must fit in shared memory
_SHARED_WORDS = SMALL_SHARED_BYTES // 4
_SORTING_BLOCKS = 64
_RECOUNT_UP_TO = 32768  # assignments that every block can count for itself, sooner than a launch could for all

_TOP_K = Kernel("top_k", "router.cuh", "TopK", "5P4i")
_TOP_K_GRADIENT = Kernel("top_k_gradient", "router.cuh", "TopKGradient", "5P4i")


@cache
def _sorting(kernel: str, dtype: torch.dtype) -> Kernel:
    return Kernel(kernel.lower(), "sort.cuh", instance(kernel, dtype), "4P6i")


@cache
def _projection(*dtypes: torch.dtype) -> Kernel:
    return Kernel("logits", "router.cuh", instance("Logits", *dtypes), "4P3i")


class PlanAddresses(NamedTuple):
    """Where the parts of a flat plan lie. Beside those of `Plan`: each row's token, and the experts by load."""

    offsets: Pointer
    order: Pointer | None = None
    rows: Pointer | None = None
    tokens: Pointer | None = None
    busiest: Pointer | None = None

    @classmethod
    def of(cls, plan: Buffer, size: int, num_experts: int) -> "PlanAddresses":
        starts = (0, size, 2 * size, 3 * size, 3 * size + num_experts + 1)
        order, rows, tokens, offsets, busiest = (plan.address.ahead(4 * start) for start in starts)
        return cls(offsets, order, rows, tokens, busiest)


def empty_plan(index: Tensor, num_experts: int) -> Tensor:
    return index.new_empty(3 * index.numel() + 2 * num_experts + 1, dtype=torch.int32)


def empty_histograms(index: Tensor, num_experts: int) -> Tensor | None:
    """The scratch space that `rank` needs."""
    if index.numel() <= _RECOUNT_UP_TO:
        return None
    return index.new_empty((_SORTING_BLOCKS, num_experts + 1), dtype=torch.int32)


def sort(index: Tensor, num_experts: int) -> Tensor:
    """Return the flat plan that `PlanAddresses` describes."""
    plan = empty_plan(index, num_experts)
    submit(rank, index, empty_histograms(index, num_experts), plan, "Sort", num_experts)
    return plan


def drop(index: Tensor, num_experts: int, capacity: int, device_capacity: Tensor | None, by_choice: bool) -> Tensor:
    out, histograms = torch.empty_like(index), empty_histograms(index, num_experts)
    submit(rank, index, histograms, out, "Drop", num_experts, capacity, device_capacity, by_choice)
    return out


def rank(
    index: Buffer,
    histograms: Buffer | None,
    out: Buffer,
    kernel: str,
    num_experts: int,
    capacity: int = 0,
    device_capacity: Buffer | None = None,
    by_choice: bool = False,
) -> Launches:
    on, size, buckets = index.gpu, index.size or 1, num_experts + 1
    warps = min(32, _SHARED_WORDS // buckets - 2)
    threads = 32 * warps
    span = threads * ceil_div(size, _SORTING_BLOCKS * threads)
    blocks = ceil_div(size, span)
    fields = (index, histograms, out, device_capacity, capacity, *index.shape, num_experts, span, by_choice)
    yield from _sorting("Count", index.dtype)(
        on, 0 if histograms is None else blocks, threads, *fields, shared=4 * buckets
    )
    yield from _sorting(kernel, index.dtype)(on, blocks, threads, *fields, shared=4 * (2 + warps) * buckets)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
    submit(_logits, aligned(x), aligned(weight), bias, out)
    return out


def _logits(x: Buffer, weight: Buffer, bias: Buffer | None, out: Buffer) -> Launches:
    kernel = _projection(x.dtype, weight.dtype)
    return kernel(x.gpu, ceil_div(out.size, 4), 128, x, weight, bias, out, len(x), *weight.shape)


def top_k(logits: Tensor, k: int, normalize: bool, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    tokens, num_experts = logits.shape
    width = 2 * num_experts + 3
    warps = min(16, _SHARED_WORDS // width)
    blocks = 1 if tokens <= 4 * warps else min(ceil_div(tokens, warps), 256)
    index, weights = logits.new_empty((tokens, k), dtype=torch.int64), logits.new_empty((tokens, k))
    totals = logits.new_empty(width if blocks == 1 else (blocks, width))
    submit(_top_k, logits, mask, index, weights, totals, normalize, blocks, warps)
    return index, weights, totals if blocks == 1 else totals.sum(0)


def _top_k(
    logits: Buffer,
    mask: Buffer | None,
    index: Buffer,
    weights: Buffer,
    totals: Buffer,
    normalize: bool,
    blocks: int,
    warps: int,
) -> Launches:
    fields = (logits, mask, index, weights, totals, *logits.shape, index.shape[1], normalize)
    return _TOP_K(logits.gpu, blocks, 32 * warps, *fields, shared=4 * warps * totals.shape[-1])


def top_k_gradient(
    logits: Tensor, index: Tensor, d_weights: Tensor | None, d_totals: Tensor | None, normalize: bool
) -> Tensor:
    d_logits = torch.empty_like(logits)
    submit(_top_k_gradient, logits, index, d_weights, d_totals, d_logits, normalize)
    return d_logits


def _top_k_gradient(
    logits: Buffer, index: Buffer, d_weights: Buffer | None, d_totals: Buffer | None, d_logits: Buffer, normalize: bool
) -> Launches:
    fields = (logits, index, d_weights, d_totals, d_logits, *logits.shape, index.shape[1], normalize)
    return _TOP_K_GRADIENT(logits.gpu, ceil_div(len(logits), 8), 256, *fields)
