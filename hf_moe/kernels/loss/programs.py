"""The cross-entropy in Triton. Each program takes one row of logits, which it reads twice and writes once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_moe.kernels.loss.scoring import Scoring

_LARGEST_BLOCK, _LOGITS_PER_WARP = 8192, 1024


@triton.jit
def _scores_and_derivatives(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor | None) -> tuple[tl.tensor, tl.tensor]:
    scores = logits.to(tl.float32) * scale
    derivatives = tl.zeros(scores.shape, tl.float32) + scale
    if cap is not None:
        tanh = 2 * tl.sigmoid(2 * scores) - 1
        scores, derivatives = cap * tanh, cap * scale * (1 - tanh * tanh)
    return scores, derivatives


@triton.jit(do_not_specialize_on_alignment=["targets"])
def hf_moe_cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    IGNORE_INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    is_labelled = target != IGNORE_INDEX
    target_score, _ = _scores_and_derivatives(tl.load(logits + target, is_labelled, 0.0), scale, cap)

    highest, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for block in range(BLOCKS):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        scores, _derivatives = _scores_and_derivatives(tl.load(logits + columns, columns < WIDTH), scale, cap)
        scores = tl.where(columns < CLASSES, scores, float("-inf"))
        highest_before, highest = highest, tl.maximum(highest, tl.max(scores, 0))
        total = total * tl.exp(highest_before - highest) + tl.sum(tl.exp(scores - highest), 0)
    tl.store(losses + row, tl.where(is_labelled, (highest - target_score) + tl.log(total), 0.0))
    tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.

    for block in range(BLOCKS):  # This goes backwards, since the row's end is the likeliest to be still in the cache.
        columns = (BLOCKS - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        scores, derivatives = _scores_and_derivatives(tl.load(logits + columns, columns < WIDTH), scale, cap)
        probabilities = tl.exp(scores - highest) * (1 / total)
        gradient = tl.where(columns == target.to(tl.int32), probabilities - 1, probabilities) * derivatives
        tl.store(logits + columns, tl.where(is_labelled & (columns < CLASSES), gradient, 0.0), columns < WIDTH)


def replace_by_gradient(logits: Tensor, classes: int, target: Tensor, ignore_index: int, scoring: Scoring) -> Tensor:
    rows, width = logits.shape
    losses, block = logits.new_empty(rows, dtype=torch.float32), min(triton.next_power_of_2(width), _LARGEST_BLOCK)
    with torch.cuda.device_of(logits):
        hf_moe_cross_entropy[(rows,)](
            logits, target.contiguous(), losses, *scoring, width, classes, ignore_index,
            BLOCK=block, BLOCKS=triton.cdiv(width, block), num_warps=max(block // _LOGITS_PER_WARP, 1),
        )  # fmt: skip
    return losses
