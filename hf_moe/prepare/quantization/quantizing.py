"""`quantize_experts`, which quantizes a model that is in memory."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from hf_moe.kernels.formats import QuantizedWeight, dequantize, quantize
from hf_moe.prepare.quantization.config import ExpertQuantizationConfig
from hf_moe.prepare.quantization.loading import ExpertQuantizer
from hf_moe.prepare.quantization.modules import ExpertWeight, non_finite_fault, quantizable_weights, refuse_shards
from hf_moe.prepare.quantization.serving import serve_quantized

Model = TypeVar("Model", bound=nn.Module)


def quantize_experts(model: Model, format: str) -> Model:
    """Quantize and freeze the routed experts of `model`, in place, and return it. Train them with LoRA.

    Args:
        model: One of Transformers' MoEs, a converted model, or a module with `FeedForwardExperts`, with or without
            adapters. Experts that are quantized in another format are rounded again.
        format: "nf4", "mxfp4", "nvfp4", "int4", "int4_g128", "fp8" or "fp8_channel".
    """
    config = ExpertQuantizationConfig(format)
    weights = quantizable_weights(model, format)
    refuse_shards(weights, "quantize_experts")
    pending = [weight for weight in weights if getattr(weight.value, "format", None) != format]
    for weight in pending:  # all are checked first, so that a model that is refused stays as it was
        if fault := non_finite_fault(weight.key, _plain_value(weight)):
            raise ValueError(fault)
    for weight in pending:
        weight.set_quantized(quantize(_plain_value(weight), format))
    serve_quantized(model, ExpertQuantizer(config, pre_quantized=False))
    return model


def _plain_value(weight: ExpertWeight) -> Tensor:
    value = weight.value
    return dequantize(value, torch.bfloat16) if isinstance(value, QuantizedWeight) else value
