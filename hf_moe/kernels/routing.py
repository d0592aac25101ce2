"""From router logits to a plan: choose experts, enforce their capacity, sort."""

from torch import Tensor

from hf_moe.kernels import twins
from hf_moe.kernels.types import Plan


def softmax_top_k(
    logits: Tensor, top_k: int, normalize: bool, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose each token's experts from `logits` (T, E), and sum what the losses and logs need.

    Returns `index` (T, k) int64, best first; `weights` (T, k), their softmax probabilities, made to sum to one if
    `normalize`; and the flat tensor that `RouterTotals` describes. A token that is False in `mask` (T,) gets
    index E and weight 0, and is left out of the totals.
    """
    return twins.softmax_top_k(logits, top_k, normalize, mask)


def drop_overflow(index: Tensor, num_experts: int, capacity: int | Tensor, first_choices_first: bool = False) -> Tensor:
    """Return `index` (T, k) with E in place of each assignment that finds its expert full.

    Experts fill in token order, or with every token's first choice before any second. Skipped assignments take no
    slot. `capacity` may be an integer scalar on the device, so that the host need not wait for it.
    """
    return twins.drop_overflow(index, num_experts, capacity, first_choices_first)


def sort_by_expert(index: Tensor, num_experts: int) -> Plan:
    """Count and sort the assignments in `index` (T, k). Those outside [0, E) are skipped."""
    return twins.sort_by_expert(index, num_experts)


def check_index(index: Tensor, num_experts: int) -> None:
    """Raise unless every entry of `index` names an expert. The host waits for the device here."""
    wrong = (index < 0) | (index >= num_experts)
    if wrong.any():
        where = wrong.nonzero()[0].tolist()
        raise IndexError(
            f"index{where} is {index[tuple(where)].item()}, but there are {num_experts} experts. "
            f"Use values from 0 to {num_experts - 1}."
        )
