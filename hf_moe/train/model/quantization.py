"""Choose the format of a run's frozen weights, and put its linear layers in 4 bits."""

import importlib.util
import logging
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_moe.kernels.formats import FORMATS
from hf_moe.prepare.lora.four_bit import FourBitLayers
from hf_moe.prepare.quantization.config import stated_quantization
from hf_moe.prepare.sites import find_moe
from hf_moe.storage.loading import stored_format
from hf_moe.train.model.parts import uncalled_layers
from hf_moe.train.recipes.settings import AdapterSettings

logger = logging.getLogger(__name__)


def expert_format(name: str, config: PreTrainedConfig, settings: AdapterSettings) -> str | None:
    """Return the format of the experts while the model `name` trains, or None if they are not quantized."""
    stated, own = stated_quantization(config), stored_format(config)
    if stated and not own:
        method = stated.get("quant_method")
        raise ValueError(f"{name} is quantized by {method!r}, which cannot be trained here. Use its 16-bit source.")
    if own and not settings.use_peft:
        raise ValueError(f"The experts of {name} are quantized as {own}, so only an adapter can train. Set use_peft.")
    has_4_bits = own is not None and FORMATS[own].codes_per_element == 2
    return settings.expert_quantization or ("nf4" if settings.load_in_4bit and not has_4_bits else own)


def quantize_linear_layers(model: Any, device: torch.device) -> None:
    """Put the blocks' linear layers in bitsandbytes' NF4. Transformers cannot, as it takes one quantizer at a time.

    Routers and gates stay as they are, and so does a layer whose owner reads its weight.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        logger.warning("load_in_4bit has quantized only the experts. For the rest, `pip install bitsandbytes`.")
        return
    FourBitLayers(modules=_quantizable_layers(model)).apply(model, device)


def _quantizable_layers(model: nn.Module) -> list[str]:
    sites = find_moe(model)
    block_types = tuple({type(site.block) for site in sites})
    layers = {layer for block in model.modules() if isinstance(block, block_types) for layer in block.modules()}
    layers -= {layer for site in sites for layer in site.router.modules()} | uncalled_layers(model)
    chosen = {layer for layer in layers if type(layer) is nn.Linear and layer.out_features > 1}
    return [name for name, layer in model.named_modules() if layer in chosen]
