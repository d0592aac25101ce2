"""What pruning costs: the loss of a pruned model on some data, and its KL divergence from the original."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.compat.trainer import IGNORE_INDEX
from hf_moe.reports.measure import evaluating
from hf_moe.surgery.pruning.calibration import to_device
from hf_moe.surgery.pruning.shrinking import Kept, Shrinkage

MEASURED_TOKENS = 2048
"""The size of a batch, whose logits are held for the original and for one trial."""
_TOKENS_AT_ONCE = 256  # whose probabilities are held in float32


class Cost(NamedTuple):
    """Two means over the labelled tokens, in nats."""

    loss: float
    kl: float


def measure_costs(
    model: Any, batches: Iterable[Mapping[str, Any]], trials: Sequence[tuple[Shrinkage, Kept]]
) -> list[Cost]:
    """Return the cost of the language model `model` as it is, and then as each of the `trials` would prune it."""
    totals, tokens = torch.zeros(1 + len(trials), 2, dtype=torch.float64), 0
    with evaluating(model):
        for batch in batches:
            inputs: dict[str, Any] = to_device(batch, model.device) | {"use_cache": False}
            if getattr(model.config.get_text_config(), "output_router_logits", False):
                inputs["output_router_logits"] = False  # The balance loss would expect all experts.
            labels = inputs.pop("labels")[:, 1:]
            is_labelled = labels != IGNORE_INDEX
            targets = labels[is_labelled]
            original = _logits(model, inputs, is_labelled)
            totals[0] += _sums(original, original, targets)
            for number, (shrinkage, kept) in enumerate(trials, 1):
                with shrinkage.tried(model, kept):
                    totals[number] += _sums(_logits(model, inputs, is_labelled), original, targets)
            tokens += len(targets)
    return [Cost(*each) for each in (totals / tokens).tolist()]


def _logits(model: Any, inputs: Mapping[str, Any], is_labelled: Tensor) -> Tensor:
    logits = model(**inputs).logits[:, :-1]
    return logits[is_labelled.to(logits.device)]


def _sums(logits: Tensor, original: Tensor, targets: Tensor) -> Tensor:
    """Return the sums of the cross-entropy and of the KL divergence from the `original` logits."""
    sums = torch.zeros(2, device=logits.device)
    pieces = (each.split(_TOKENS_AT_ONCE) for each in (logits, original, targets.to(logits.device)))
    for new, old, wanted in zip(*pieces, strict=True):
        new, old = new.float().log_softmax(-1), old.float().log_softmax(-1)
        sums[0] += functional.nll_loss(new, wanted, reduction="sum")
        sums[1] += (old.exp() * (old - new)).where(old > -torch.inf, 0).sum()  # A head may bar some tokens.
    return sums.cpu()
