"""A sequence classifier for each of Transformers' MoEs that has none, such as Granite's, to make a reward model of.

Importing this module lets `AutoModelForSequenceClassification` build them. It cannot be done in the public way, which
ignores a class for one of Transformers' own configs. The private names here hold in Transformers 5.17 to 5.27.
"""

import sys
from functools import cache
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES


class AddedClassifier(GenericForSequenceClassification):
    """Transformers' usual head, on a family for which it has no such class. Loading one takes `import hf_moe`."""


@cache
def _added_classifier(config_class: Any) -> type[PreTrainedModel] | None:
    """Return a classifier for this config, or None unless it is that of a text MoE of Transformers that has none."""
    is_stock = getattr(config_class, "__module__", "").startswith("transformers.models.")
    if not is_stock or config_class.model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return None
    language_model: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    if "text_config" in config_class.sub_configs or getattr(language_model, "config_class", None) is not config_class:
        return None
    if not any(name.endswith("Experts") for name in vars(sys.modules[language_model.__module__])):
        return None
    family = next(base for base in language_model.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = f"{language_model.__name__.removesuffix('ForCausalLM')}ForSequenceClassification"
    # Transformers reads the source of a class's module to learn which attention and experts that class can use.
    members = {"__module__": language_model.__module__, "config_class": config_class}
    return type(name, (AddedClassifier, family), members)


class _ClassifiersOnDemand(dict[Any, Any]):
    """The classifiers that others have registered, by config class, and ours for a config that has none."""

    def __contains__(self, config_class: object) -> bool:
        return super().__contains__(config_class) or _added_classifier(config_class) is not None

    def __missing__(self, config_class: object) -> type[PreTrainedModel]:
        if (classifier := _added_classifier(config_class)) is None:
            raise KeyError(config_class)
        return classifier


_classifiers: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
_classifiers._extra_content = _ClassifiersOnDemand(_classifiers._extra_content)
