"""Pruning: a smaller MoE of the same architecture, which keeps the experts that some data needs.

counts.py       says how many experts an architecture can hold, and sets that number in a config
calibration.py  runs the model on the data, and records what its experts compute
criteria.py     turns that record into the order in which each layer's experts are dropped
shrinking.py    takes experts out of a model in memory, for good or for a trial
cost.py         measures the loss and the KL divergence of such trials
placement.py    says whether a model fits the GPUs for all this, or must be offloaded
writing.py      copies a checkpoint without the dropped experts
advice.py       gives the routing report its figures on pruning
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from hf_moe.surgery.pruning.calibration import calibrate
from hf_moe.surgery.pruning.counts import Limits
from hf_moe.surgery.pruning.criteria import DEFAULT_CRITERION, check_criterion, rank_experts
from hf_moe.surgery.pruning.shrinking import Shrinkage, check_shrinkable

Model = TypeVar("Model", bound=nn.Module)


def prune_experts(
    model: Model, batches: Iterable[Mapping[str, Any]], keep: int | float, *, criterion: str = DEFAULT_CRITERION
) -> Model:
    """Keep the best `keep` experts of each layer, in their order. This changes the model in place, and returns it.

    The kept experts' weights stay as they are, quantized or not. The routers and the config follow, so
    `save_pretrained` writes an ordinary checkpoint. After an error the model is unchanged.

    Args:
        model: One of Transformers' MoE models or a converted one, without an adapter. It may be offloaded.
        batches: Dicts of the model's inputs, with text like that which the pruned model will serve. Every token counts
            that the `attention_mask` does not hide.
        keep: A number of experts, or a fraction of them such as 0.5.
        criterion: "reconstruction" drops one expert after another, each time the one whose loss changes the layer's
            output least, and spares the tokens that other layers have damaged. "layerwise" does the same for each layer
            by itself. "reap", "frequency", "contribution" and "energy" score each expert on its own.
    """
    check_criterion(criterion)
    inner = check_shrinkable(model)
    limits = Limits.of(inner)
    shrinkage = Shrinkage(inner, count := limits.count(keep))
    ranking = rank_experts(calibrate(inner, batches), limits.groups, criterion)
    shrinkage.apply(inner, ranking.best(count))
    return model
