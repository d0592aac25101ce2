"""Frozen experts in 4 or 8 bits: quantizing them in memory or while they load, and loading those published so."""

from hf_moe.prepare.quantization.config import ExpertQuantizationConfig
from hf_moe.prepare.quantization.dequantizing import dequantize_experts
from hf_moe.prepare.quantization.modules import count_weights, quantized_bytes, quantized_format
from hf_moe.prepare.quantization.opening import load_quantized
from hf_moe.prepare.quantization.published import published_format
from hf_moe.prepare.quantization.quantizing import quantize_experts
from hf_moe.prepare.quantization.remote_code import without_quantization
from hf_moe.prepare.quantization.state_dicts import guard_state_dicts

__all__ = [
    "ExpertQuantizationConfig",
    "count_weights",
    "dequantize_experts",
    "guard_state_dicts",
    "load_quantized",
    "published_format",
    "quantize_experts",
    "quantized_bytes",
    "quantized_format",
    "without_quantization",
]
