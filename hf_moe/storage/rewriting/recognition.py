"""Recognising, from a checkpoint's headers, which tensors hold each weight and in which encoding."""

from collections.abc import Mapping
from typing import Any

import torch

from hf_moe.kernels.formats import FORMATS, fp8, mxfp4
from hf_moe.prepare.quantization.headers import TensorSpec
from hf_moe.prepare.quantization.toolkits import settings as toolkits
from hf_moe.prepare.quantization.toolkits.layouts import matrix_layout, quantized_modules
from hf_moe.storage.rewriting.encodings import BlockFp8, Mxfp4Blocks, Mxfp4Rows, OwnFormat, Plain, StoredWeight
from hf_moe.storage.rewriting.toolkit_matrix import ToolkitMatrix

PUBLISHED_METHODS = ("fp8", "mxfp4", *toolkits.METHODS)
"""The values of `quant_method` in the published checkpoints that can be read."""


def find_weights(
    specs: Mapping[str, TensorSpec], quantization: Mapping[str, Any], transposed: bool
) -> dict[str, StoredWeight]:
    """Group the tensors of a checkpoint into weights, each under the key that it would have if it were plain.

    Args:
        specs: The checkpoint's tensors.
        quantization: The `quantization_config` of its config.json, or nothing.
        transposed: Whether the model has its experts as (E, in, out).
    """
    if (method := quantization.get("quant_method")) not in (None, "hf_moe", *PUBLISHED_METHODS):
        raise ValueError(f"The model is quantized by {method!r}, which hf_moe cannot read. Use its 16-bit source.")
    if method in toolkits.METHODS:
        weights = _toolkit_weights(specs, quantization)
    else:
        weights = dict(filter(None, (_quantized_weight(key, specs, quantization, transposed) for key in specs)))
    taken = set()
    for key, weight in weights.items():
        for part, spec in weight.encoding.specs(key, weight.shape).items():
            if specs.get(part) != spec:
                raise ValueError(f"The checkpoint's {part} is {specs.get(part, 'missing')}, but {method} needs {spec}.")
            taken.add(part)
    return weights | {
        key: StoredWeight(spec.shape, Plain(spec.dtype)) for key, spec in specs.items() if key not in taken
    }


def _quantized_weight(
    key: str, specs: Mapping[str, TensorSpec], quantization: Mapping[str, Any], transposed: bool
) -> tuple[str, StoredWeight] | None:
    """Return the weight whose codes are the tensor `key`, or None if that tensor holds no codes."""
    method, (dtype, shape) = quantization.get("quant_method"), specs[key]
    if method == "mxfp4" and key.endswith("_blocks"):
        *experts, width, blocks, _ = shape
        return key.removesuffix("_blocks"), StoredWeight((*experts, blocks * mxfp4.BLOCK, width), Mxfp4Blocks())
    if method == "hf_moe" and f"{key}_scales" in specs:
        (count, height, elements), record = shape, FORMATS[quantization["format"]]
        width = elements * record.codes_per_element
        shape = (count, width, height) if transposed else (count, height, width)
        return key, StoredWeight(shape, OwnFormat(record.name, transposed))
    if method == "fp8" and dtype in (fp8.E4M3, torch.int8):
        candidates = (f"{key}_scale_inv", f"{key.removesuffix('.weight')}.scale")
        if (scale_key := next((name for name in candidates if name in specs), None)) is None:
            raise ValueError(f"The checkpoint has {key} in FP8, but not its scales. Save or download it again.")
        if dtype == torch.int8:
            *rows, half_width = shape
            return key, StoredWeight((*rows, 2 * half_width), Mxfp4Rows(scale_key, specs[scale_key].dtype))
        powers_of_two = quantization.get("scale_fmt") == "ue8m0"
        return key, StoredWeight(shape, BlockFp8(scale_key, specs[scale_key].dtype, powers_of_two))
    return None


def _toolkit_weights(specs: Mapping[str, TensorSpec], quantization: Mapping[str, Any]) -> dict[str, StoredWeight]:
    usual_format = toolkits.experts_format(dict(quantization))
    layouts = {module: matrix_layout(module, own, usual_format) for module, own in quantized_modules(specs).items()}
    return {f"{module}.weight": StoredWeight(each.shape, ToolkitMatrix(each)) for module, each in layouts.items()}
