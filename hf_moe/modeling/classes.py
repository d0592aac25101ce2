"""Makes each family's config and model classes, and registers them with Transformers' Auto classes."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from hf_moe.modeling.configuration import ConfigMixin
from hf_moe.modeling.mixins import CausalLM, Classifier, MoEModel, Trunk
from hf_moe.upcycling.families import FAMILIES, PREFIX, Family

MOE_CLASSES: dict[type[PreTrainedModel], type[MoEModel]] = {}
"""For each dense class, the class that conversion gives it."""


def _register(family: Family) -> None:
    dense_config = CONFIG_MAPPING[family.model_type]
    config = _subclass(ConfigMixin, dense_config, model_type=PREFIX + family.model_type)
    AutoConfig.register(config.model_type, config)
    for auto, mapping, mixin in (
        (AutoModel, MODEL_MAPPING, Trunk),
        (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING, CausalLM),
        (AutoModelForSequenceClassification, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, Classifier),
    ):
        dense = mapping[dense_config]
        attributes = {"forward": _with_signature(mixin.forward, dense.forward)} if "forward" in vars(mixin) else {}
        arguments = tuple(inspect.signature(dense.forward).parameters)[1:]
        moe = MOE_CLASSES[dense] = _subclass(mixin, dense, config_class=config, dense_class=dense, **attributes)
        moe.forward_arguments = arguments
        moe.trunk_class = MOE_CLASSES[MODEL_MAPPING[dense_config]]
        auto.register(config, moe)


def _subclass(mixin: type, dense: type, **attributes: Any) -> Any:
    """`LlamaModel` gives `LlamaHfMoeModel`. Transformers reads the task from the end of the name."""
    name = re.sub(r"(?=Config|LMHead|For|Model)", "HfMoe", dense.__name__, count=1)
    cls = globals()[name] = type(name, (mixin, dense), {"__module__": __name__, **attributes})  # where pickle looks
    return cls


def _with_signature(forward: Callable[..., Any], dense_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Trainer and `generate` read from the signature which inputs a model takes."""

    def signed(self: MoEModel, *args: Any, **kwargs: Any) -> Any:
        return forward(self, *args, **kwargs)

    signed.__signature__ = inspect.signature(dense_forward)  # type: ignore[attr-defined]
    return signed


for _family in FAMILIES.values():
    _register(_family)
