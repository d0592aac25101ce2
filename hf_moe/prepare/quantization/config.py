"""`ExpertQuantizationConfig`, which a quantized model also saves in its config.json."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_moe.kernels.formats import check_format

METHOD = "hf_moe"
MODELOPT = "modelopt"


@register_quantization_config(METHOD)
class ExpertQuantizationConfig(QuantizationConfigMixin):
    """Pass this to `from_pretrained` as `quantization_config` to quantize the routed experts as they load.

    Only one weight at a time is held in 16 bits.

    Args:
        format: "nf4", "mxfp4", "nvfp4", "int4", "int4_g128", "fp8" or "fp8_channel".
        quant_method: The name by which Transformers knows this config. Leave it out.
        unquantized: The weights that stay as they are, each by the end of its key, such as
            "layers.0.mlp.experts.down_proj". `load_packed` lists here those that a checkpoint has in 16 bits.
    """

    unquantized: Sequence[str] = ()

    def __init__(self, format: str = "nf4", quant_method: str = METHOD, unquantized: Sequence[str] = ()) -> None:
        check_format(format)
        if isinstance(unquantized, str):
            raise TypeError(f"unquantized={unquantized!r} must be a list of keys. Put it in brackets.")
        self.format, self.quant_method = format, quant_method
        if unquantized:  # otherwise it stays out of config.json
            self.unquantized = list(unquantized)


def stated_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the `quantization_config` of a model's config or of its text model's, as a dict. It may be empty."""
    found = (getattr(owner, "quantization_config", None) for owner in (config, config.get_text_config()))
    stated: Any = next(filter(None, found), {})
    stated = stated if isinstance(stated, dict) else stated.to_dict()
    if "quant_algo" in stated and (stated.get("quant_method") or MODELOPT).startswith(MODELOPT):
        return stated | {"quant_method": MODELOPT}  # its releases leave the method out, or add the format to it
    return stated
