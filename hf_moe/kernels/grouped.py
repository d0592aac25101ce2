"""The unfused steps of a layer: tokens to sorted rows, one product per expert, rows back to tokens."""

from torch import Tensor

from hf_moe.kernels import twins
from hf_moe.kernels.types import Plan


def scatter(x: Tensor, plan: Plan) -> Tensor:
    """Copy the tokens `x` (T, H) to their sorted rows (R, H). Skipped rows are zero."""
    return twins.scatter(x, plan)


def grouped_matmul(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `weight[e]` (out, in) and `bias[e]` to the rows from `offsets[e]` up to `offsets[e + 1]`.

    Rows past the last offset give zeros. Follows autocast, as `torch.nn.functional.linear` does.
    """
    return twins.grouped_matmul(rows, weight, offsets, bias)


def gather(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Sum each token's k `rows` (R, H), times `weights` (T, k) if given, into (T, H). Skipped ones add nothing."""
    return twins.gather(rows, plan, weights)
