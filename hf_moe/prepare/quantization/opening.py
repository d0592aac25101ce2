"""`load_quantized`, which opens any checkpoint with its experts quantized."""

import copy
import os
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hf_moe.kernels.formats import FORMATS
from hf_moe.prepare.quantization.config import METHOD, ExpertQuantizationConfig, stated_quantization
from hf_moe.prepare.quantization.modules import quantized_format
from hf_moe.prepare.quantization.published import PUBLISHED_METHOD, published_format
from hf_moe.prepare.quantization.quantizing import quantize_experts
from hf_moe.prepare.quantization.toolkits.loading import TOOLKIT_METHOD
from hf_moe.prepare.quantization.toolkits.settings import METHODS, with_modelopt_file

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")
_NOT_OVERRIDES = ("dtype", "torch_dtype", "quantization_config", "experts_implementation", *_HUB_OPTIONS)


def load_quantized(
    name_or_path: str | os.PathLike[str], format: str | None = None, *, auto_class: Any = None, **kwargs: Any
) -> PreTrainedModel:
    """Load an MoE with its experts quantized, as `load_packed` does when it offloads nothing.

    The arguments are the same. `auto_class` may be any class that has a `from_pretrained`.
    """
    config = copy.deepcopy(kwargs.pop("config", None))
    config = config or AutoConfig.from_pretrained(name_or_path, **{k: kwargs[k] for k in _HUB_OPTIONS if k in kwargs})
    config = with_modelopt_file(config, name_or_path, **kwargs)
    for name in [name for name in kwargs if hasattr(config, name) and name not in _NOT_OVERRIDES]:
        setattr(config, name, kwargs.pop(name))  # such as num_labels; from_pretrained sets none on a config it is given
    wanted, stated = format and ExpertQuantizationConfig(format), stated_quantization(config)
    method = stated.get("quant_method")
    if published := published_format(config):
        vars(config.get_text_config()).pop("quantization_config", None)
        config.quantization_config = _loader_settings(method, published)
    elif method not in (None, METHOD) and not stated.get("dequantize"):
        raise ValueError(f"{name_or_path} is quantized by {method!r}, which hf_moe cannot read. Use its 16-bit source.")
    elif method != METHOD and not wanted:
        choices = ", ".join(map(repr, FORMATS))
        raise ValueError(f"{name_or_path} loads unquantized, so load_packed needs a format: one of {choices}.")
    elif method is None:
        kwargs["quantization_config"] = wanted

    load = (auto_class or _saved_class(config)).from_pretrained
    model, report = load(name_or_path, config=config, output_loading_info=True, **kwargs)
    if missing := sorted(key for key in report["missing_keys"] if not _is_new_head(model, key)):
        raise ValueError(f"{name_or_path} lacks {missing[0]}. Save or download it again.")
    return model if format in (None, published, quantized_format(model)) else quantize_experts(model, format)


def _loader_settings(method: str | None, format: str) -> dict[str, Any]:
    """Return the `quantization_config` that makes `from_pretrained` use our quantizer for a published `method`."""
    if method in METHODS:
        return {"quant_method": TOOLKIT_METHOD, "format": format}
    return {"quant_method": PUBLISHED_METHOD, "format": format, "stated_method": method}


def _saved_class(config: PreTrainedConfig) -> Any:
    """Return the class that `config.architectures` names. Only an Auto class can find one that is remote code."""
    for name in config.architectures or ():
        saved = getattr(transformers, name, None)
        if saved is not None and isinstance(config, saved.config_class):
            return saved
    return AutoModelForCausalLM


def _is_new_head(model: PreTrainedModel, key: str) -> bool:
    """Return whether `key` belongs to a head, such as a classifier, that the caller wants in place of the saved one."""
    outside_backbone = model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")
    is_saved_class = type(model).__name__ in (model.config.architectures or ())
    return outside_backbone and not is_saved_class and model.get_output_embeddings() is None
