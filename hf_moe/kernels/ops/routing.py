"""From router logits to a plan: choose experts, enforce their capacity, sort."""

from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels import reference
from hf_moe.kernels.backend import FLOATS, backend_for
from hf_moe.kernels.cuda import routing
from hf_moe.kernels.ops.autograd import begin_backward, opaque, save
from hf_moe.kernels.ops.checks import check_assignments, check_axes, check_floating, check_num_experts, check_shape
from hf_moe.kernels.types import Plan

_FEW_TOKENS = 64
_MOST_RANKED, _MOST_HIGHEST = 1024, 16  # The kernel reads a row once for each score that it finds.


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply the router's linear map in float32 or better, also under autocast, so that close scores stay distinct."""
    if _suits_logits_kernel(x, weight, bias):
        return _logits(x.contiguous(), weight.contiguous(), bias if bias is None else bias.contiguous())
    return reference.router_logits(x, weight, bias)


def _suits_logits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether the logits kernel, which is for generation, applies. PyTorch takes and checks all other cases."""
    if torch.is_grad_enabled() or x.ndim != 2 or backend_for(x) == "torch":
        return False
    tokens, width = x.shape
    fits = weight.shape[1:] == (width,) and weight.device == x.device and x.dtype in FLOATS and weight.dtype in FLOATS
    if bias is not None:
        fits = fits and (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], weight.dtype, x.device)
    return fits and tokens <= _FEW_TOKENS and not width % 8


def softmax_top_k(
    logits: Tensor, top_k: int, normalize: bool, mask: Tensor | None = None, forced: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose each token's experts from `logits` (T, E), and sum what the losses and logs need, in float32 at least.

    Returns `index` (T, k) int64, best first; `weights` (T, k), their softmax probabilities, made to sum to one if
    `normalize`; and the flat tensor that `RouterTotals` describes. A token that is False in `mask` (T,) gets
    index E and weight 0, and is left out of the totals.

    A token whose k ids in `forced` (T, k) all name experts takes those, in that order, with the weights that `logits`
    give them. Any other token, such as one whose ids are -1, chooses freely.
    """
    check_axes("logits", logits, "(T, E)")
    check_floating("logits", logits)
    check_num_experts(logits.shape[1])
    check_shape("mask", mask, "(T,)", logits.shape[:1], logits)
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"top_k={top_k} must lie between 1 and the number of experts, {logits.shape[1]}.")
    check_shape("forced", forced, "(T, k)", (logits.shape[0], top_k), logits)
    if logits.dtype.itemsize < 4:
        logits = logits.float()
    if mask is not None:
        mask = mask.bool().contiguous()
    if forced is not None:
        forced = forced.long().contiguous()
    if backend_for(logits) == "torch":
        return reference.softmax_top_k(logits, top_k, normalize, mask, forced)
    run = _TopK.apply if logits.requires_grad else _top_k
    return run(logits.contiguous(), top_k, normalize, mask, forced)


def can_find_highest(scores: Tensor, k: int) -> bool:
    """Return whether `find_highest` serves these `scores` (..., E), and is faster than `torch.topk`."""
    has_kernel = scores.dtype in FLOATS and backend_for(scores) != "torch"
    return has_kernel and scores.shape[-1] <= _MOST_RANKED and 1 <= k <= min(scores.shape[-1], _MOST_HIGHEST)


def drop_overflow(index: Tensor, num_experts: int, capacity: int | Tensor, first_choices_first: bool = False) -> Tensor:
    """Return `index` (T, k) with E in place of each assignment that finds its expert full.

    Experts fill in token order, or with every token's first choice before any second. Skipped assignments take no
    slot. `capacity` may be an integer scalar on the device, so that the host need not wait for it.
    """
    check_assignments(index, num_experts)
    if backend_for(index) == "torch":
        return reference.drop_overflow(index, num_experts, capacity, first_choices_first)
    if isinstance(capacity, Tensor):
        return _drop(index.contiguous(), num_experts, 0, capacity.to(index.device, torch.int64), first_choices_first)
    return _drop(index.contiguous(), num_experts, min(capacity, index.numel()), None, first_choices_first)


def sort_by_expert(index: Tensor, num_experts: int) -> Plan:
    """Count and sort the assignments in `index` (T, k). Those outside [0, E) are skipped."""
    check_assignments(index, num_experts)
    if backend_for(index) == "torch":
        return reference.sort_by_expert(index, num_experts)
    size = index.numel()
    order, rows, _, offsets, _ = _sort(index.contiguous(), num_experts).split(
        [size] * 3 + [num_experts + 1, num_experts]
    )
    return Plan(offsets, order, rows.view(index.shape))


def check_index(index: Tensor, num_experts: int) -> None:
    """Raise unless every entry of `index` names an expert. The host waits for the device here."""
    wrong = (index < 0) | (index >= num_experts)
    if wrong.any():
        where = wrong.nonzero()[0].tolist()
        raise IndexError(
            f"index{where} is {index[tuple(where)].item()}, but there are {num_experts} experts. "
            f"Use values from 0 to {num_experts - 1}."
        )


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, k: int, normalize: bool, mask: Tensor | None, forced: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        index, weights, totals = _top_k(logits, k, normalize, mask, forced)
        save(ctx, logits, index)
        ctx.normalize = normalize
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return index, weights, totals

    @staticmethod
    def backward(ctx: Any, _: Any, d_weights: Tensor | None, d_totals: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, index = begin_backward(ctx)
        d_weights, d_totals = [d if d is None else d.contiguous() for d in (d_weights, d_totals)]
        return _top_k_gradient(logits, index, d_weights, d_totals, ctx.normalize), None, None, None, None


def _top_k_shapes(logits: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    weights = logits.new_empty((logits.shape[0], k))
    return weights.long(), weights, logits.new_empty(2 * logits.shape[1] + 3)


_logits = opaque("logits", routing.logits, lambda x, w, _: x.new_empty((x.shape[0], w.shape[0]), dtype=torch.float32))
_top_k = opaque("top_k", routing.top_k, _top_k_shapes)
_top_k_gradient = opaque("top_k_gradient", routing.top_k_gradient, lambda logits, *_: torch.empty_like(logits))
_drop = opaque("drop", routing.drop, lambda index, *_: torch.empty_like(index))
_sort = opaque("sort", routing.sort, routing.empty_plan)

opaque("highest", routing.highest, routing.empty_index)
find_highest = torch.ops.hf_moe.highest.default
"""The operator that gives the places of the k highest of contiguous float32 scores (..., E), best first. Ties go to
the lower place. It is for traced graphs, where it stands in for `torch.topk`."""
