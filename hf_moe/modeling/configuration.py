"""What a converted model's `config.json` holds beyond the dense model's, and the file that is saved beside it."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hf_moe.config import MoEConfig
from hf_moe.folders import STUB_NAME

# A dense class would load our checkpoint with random MLPs, and only warn. But it refuses an `experts_implementation`
# that is not registered, and quotes it. Checkpoints hold this text, so it must stay understood.
SENTINEL = "hf_moe checkpoint: import hf_moe, then load it with an AutoModel class"

AUTO_MAP = {
    "AutoConfig": f"{STUB_NAME}.Config",
    "AutoModel": f"{STUB_NAME}.Model",
    "AutoModelForCausalLM": f"{STUB_NAME}.ForCausalLM",
    "AutoModelForSequenceClassification": f"{STUB_NAME}.ForSequenceClassification",
}
# It names nothing inside hf_moe, so that it works with every later release.
STUB = '''\
"""Lets `trust_remote_code=True` load this model. The code is in the hf_moe package, which registers it on import."""

import transformers

try:
    import hf_moe  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("This model needs the hf_moe package. Install it, then load the model again.") from error

Config = transformers.CONFIG_MAPPING["{model_type}"]
Model = transformers.MODEL_MAPPING[Config]
ForCausalLM = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[Config]
ForSequenceClassification = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[Config]
'''


class ConfigMixin(PreTrainedConfig):
    """Goes before a dense config class. The attribute `moe` holds `MoEConfig.to_dict()`."""

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs["moe"] = MoEConfig.from_dict(kwargs.get("moe", {})).to_dict()
        kwargs.setdefault("experts_implementation", SENTINEL)
        kwargs.pop("auto_map", None)
        super().__post_init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"experts_implementation": SENTINEL, "auto_map": dict(AUTO_MAP)}

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        Path(save_directory, f"{STUB_NAME}.py").write_text(STUB.format(model_type=self.model_type))

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing. Transformers calls this after reading the stub, and would then save our source with the model."""
