"""Lets `trust_remote_code=True` load this model. The code is in the hf_moe package, which registers it on import."""

import transformers

try:
    import hf_moe  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("This model needs the hf_moe package. Install it, then load the model again.") from error

Config = transformers.CONFIG_MAPPING["hf_moe_llama"]
Model = transformers.MODEL_MAPPING[Config]
ForCausalLM = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[Config]
ForSequenceClassification = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[Config]
