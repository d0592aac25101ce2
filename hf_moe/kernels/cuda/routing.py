"""Launches csrc/router.cuh and csrc/sort.cuh."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.cuda.driver import Kernel, ceil_div, gpu_of, instance

MAX_EXPERTS = 4096  # three counters for each must fit in shared memory
_SHARED_WORDS = Kernel.SMALL_SHARED_BYTES // 4
_RECOUNT_UP_TO = 32768  # assignments that every block can count for itself, sooner than a launch could for all

_top_k = Kernel("top_k", "router.cuh", "TopK", "5P4i")
_top_k_gradient = Kernel("top_k_gradient", "router.cuh", "TopKGradient", "5P4i")


@cache
def _sorting(kernel: str, dtype: torch.dtype) -> Kernel:
    return Kernel(kernel.lower(), "sort.cuh", instance(kernel, dtype), "4P6i")


class PlanAddresses(NamedTuple):
    """Where the parts of a flat plan lie. Beside those of `Plan`: each row's token, and the experts by load."""

    order: int
    rows: int
    tokens: int
    offsets: int
    busiest: int

    @classmethod
    def of(cls, plan: Tensor, size: int, num_experts: int) -> "PlanAddresses":
        start, step = plan.data_ptr(), 4 * size
        return cls(start, start + step, start + 2 * step, start + 3 * step, start + 3 * step + 4 * (num_experts + 1))


def empty_plan(index: Tensor, num_experts: int) -> Tensor:
    return index.new_empty(3 * index.numel() + 2 * num_experts + 1, dtype=torch.int32)


def sort(index: Tensor, num_experts: int) -> Tensor:
    """Return the flat plan that `PlanAddresses` describes."""
    return _rank("Sort", index, num_experts, empty_plan(index, num_experts))


def drop(index: Tensor, num_experts: int, capacity: int, device_capacity: Tensor | None, by_choice: bool) -> Tensor:
    return _rank("Drop", index, num_experts, torch.empty_like(index), capacity, device_capacity, by_choice)


def _rank(
    kernel: str,
    index: Tensor,
    num_experts: int,
    out: Tensor,
    capacity: int = 0,
    device_capacity: Tensor | None = None,
    by_choice: bool = False,
) -> Tensor:
    on, size, buckets = gpu_of(index), index.numel(), num_experts + 1
    warps = min(32, _SHARED_WORDS // buckets - 2)
    threads = 32 * warps
    span = threads * ceil_div(size or 1, 64 * threads)
    blocks = ceil_div(size or 1, span)
    histograms = index.new_empty((blocks, buckets), dtype=torch.int32) if size > _RECOUNT_UP_TO else None
    fields = (index, histograms, out, device_capacity, capacity, *index.shape, num_experts, span, by_choice)
    # Called even with no blocks, which loads it, so that the first large batch has nothing to compile.
    _sorting("Count", index.dtype)(on, 0 if histograms is None else blocks, threads, *fields, shared=4 * buckets)
    _sorting(kernel, index.dtype)(on, blocks, threads, *fields, shared=4 * (2 + warps) * buckets)
    return out


def top_k(logits: Tensor, k: int, normalize: bool, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    on, (tokens, num_experts) = gpu_of(logits), logits.shape
    width = 2 * num_experts + 3
    warps = min(16, _SHARED_WORDS // width)
    blocks = 1 if tokens <= 4 * warps else min(ceil_div(tokens, warps), 2 * on.multiprocessors)
    index, weights = logits.new_empty((tokens, k), dtype=torch.int64), logits.new_empty((tokens, k))
    totals = logits.new_empty(width if blocks == 1 else (blocks, width))
    fields = (logits, mask, index, weights, totals, tokens, num_experts, k, normalize)
    _top_k(on, blocks, 32 * warps, *fields, shared=4 * warps * width)
    return index, weights, totals if blocks == 1 else totals.sum(0)


def top_k_gradient(
    logits: Tensor, index: Tensor, d_weights: Tensor | None, d_totals: Tensor | None, normalize: bool
) -> Tensor:
    d_logits = torch.empty_like(logits)
    fields = (logits, index, d_weights, d_totals, d_logits, *logits.shape, index.shape[1], normalize)
    _top_k_gradient(gpu_of(logits), ceil_div(len(logits), 8), 256, *fields)
    return d_logits
