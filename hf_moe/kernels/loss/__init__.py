"""The cross-entropy of logits together with its gradient, in one launch and in the logits' own memory."""

from torch import Tensor

from hf_moe.kernels.loss.scoring import Scoring

__all__ = ["Scoring", "replace_by_gradient"]


def replace_by_gradient(logits: Tensor, classes: int, target: Tensor, ignore_index: int, scoring: Scoring) -> Tensor:
    """Return each row's loss in float32, and overwrite the `logits` with the gradient of those losses' sum.

    This needs Triton. The logits are contiguous, and their columns after the first `classes` are padding. Each target
    is one of the classes, or else `ignore_index`.
    """
    from hf_moe.kernels.loss import programs  # It imports Triton.

    return programs.replace_by_gradient(logits, classes, target, ignore_index, scoring)
