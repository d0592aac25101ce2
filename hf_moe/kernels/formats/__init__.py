"""The formats of quantized weights, each kind in a file of its own, and the weight that holds one of them."""

from hf_moe.kernels.formats.record import Format, PublishedLayout
from hf_moe.kernels.formats.weight import FORMATS, QuantizedWeight, check_format, check_width, dequantize, quantize

__all__ = [
    "FORMATS",
    "Format",
    "PublishedLayout",
    "QuantizedWeight",
    "check_format",
    "check_width",
    "dequantize",
    "quantize",
]
