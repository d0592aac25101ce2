"""The tensors in which compressed-tensors and ModelOpt store one quantized matrix (out, in), and what they mean.

Format             Codes                                 weight_scale            Also
nvfp4              weight or weight_packed, uint8        E4M3 (out, in / 16)     weight_scale_2 or weight_global_scale
mxfp4              weight_packed, uint8                  uint8 (out, in / 32)
int4 and the like  weight_packed, int32 (out, in / 8)    (out, in / group)
fp8_channel        weight, E4M3                          (out, 1), or just one
fp8                weight, E4M3                          one for 128 by 128

The codes have the same bytes as ours. One checkpoint may mix these, so each matrix is recognised by its own tensors.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.formats import FORMATS, fp8, int4, nvfp4
from hf_moe.prepare.quantization.headers import TensorSpec
from hf_moe.prepare.quantization.toolkits.settings import WAY_OUT

Specs = Mapping[str, TensorSpec]
Parts = Mapping[str, Tensor]
"""The tensors of one matrix, each by the last part of its key."""

SCALES, MULTIPLIER, DIVISOR, SHAPE = "weight_scale", "weight_scale_2", "weight_global_scale", "weight_shape"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_COMPANIONS = (SHAPE, "input_scale", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point")
_OF_THE_CACHE = tuple(f"{kind}_{part}" for kind in ("q", "k", "v", "kv", "prob") for part in ("scale", "zero_point"))
_OF_THE_CACHE += ("k_bias", "v_bias")


class MatrixLayout(NamedTuple):
    """How one matrix is stored."""

    format: str
    shape: tuple[int, int]
    parts: dict[str, TensorSpec]
    """The tensors that hold its values, each by the last part of its key. The codes come first."""
    companions: dict[str, TensorSpec]
    """The tensors that are stored with it, but say nothing of its values: its shape, and its activations' scales."""

    @property
    def codes_name(self) -> str:
        return next(iter(self.parts))

    def codes(self, stored: Tensor) -> Tensor:
        """Return the `stored` codes as the format holds them. A loader may have widened them, which loses nothing."""
        return stored.to(self.parts[self.codes_name].dtype).view(FORMATS[self.format].codes_dtype)

    def scales(self, parts: Parts) -> tuple[Tensor, ...]:
        """Return what the format's scales are made of. The first axis of each tensor runs down the matrix."""
        stored, record = parts[SCALES], FORMATS[self.format]
        if self.format == "nvfp4":
            return nvfp4.Scales.of(stored, parts.get(MULTIPLIER, 1.0), parts.get(DIVISOR, 1.0))
        if self.format == "mxfp4":
            return (stored,)
        down, across = (-(-side // block) for side, block in zip(self.shape, record.block, strict=True))
        if self.format.startswith("int4"):
            wide = stored.repeat_interleave(across // stored.shape[1], 1).to(int4.SCALE_DTYPES[record.scales_dtype])
        else:
            wide = stored.float().reshape(-1, across).expand(down, across).contiguous()
        return (wide.view(record.scales_dtype),)

    def decode(self, parts: Parts) -> Tensor:
        """Return the matrix in float32."""
        return FORMATS[self.format].decode(self.codes(parts[self.codes_name]), joined_scales([(self, parts)]))


def joined_scales(matrices: Sequence[tuple[MatrixLayout, Parts]]) -> Tensor:
    """Return, as their format holds them, the scales of one matrix that has the rows of all these."""
    joined = [torch.cat(each) for each in zip(*(layout.scales(parts) for layout, parts in matrices), strict=True)]
    first, _ = matrices[0]
    return nvfp4.Scales(*joined).joined() if first.format == "nvfp4" else joined[0]


def is_for_serving(key: str) -> bool:
    """Return whether a tensor only tells a server how to quantize activations or its cache, or repeats a shape."""
    return key.rpartition(".")[2] in (*_COMPANIONS, *_OF_THE_CACHE)


def quantized_modules(specs: Specs) -> dict[str, dict[str, TensorSpec]]:
    """Return the tensors of each module that has codes or a weight's scales, by the module's name and their own."""
    modules: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    for key, spec in specs.items():
        module, _, name = key.rpartition(".")
        modules[module][name] = spec

    def is_quantized(name: str, spec: TensorSpec) -> bool:
        holds_codes = spec.dtype.itemsize == 1 and (name == "weight" or spec.dtype.is_floating_point)
        return holds_codes or name.endswith(("weight_packed", SCALES))

    return {module: own for module, own in modules.items() if any(map(is_quantized, own, own.values()))}


def matrix_layout(module: str, tensors: Specs, usual_format: str | None) -> MatrixLayout:
    """Recognise the layout of one of the `quantized_modules`, or raise.

    A matrix that is one block of FP8, with its one scale, fits two formats. It gets the `usual_format` of the two.
    """
    codes_name = "weight_packed" if "weight_packed" in tensors else "weight"
    names = (codes_name, SCALES, MULTIPLIER, DIVISOR)
    if strange := [name for name in tensors if name not in (*names, "bias") and not is_for_serving(name)]:
        raise ValueError(f"hf_moe cannot read weights that are stored with {module}.{min(strange)}. {WAY_OUT}")
    parts = {name: tensors[name] for name in names if name in tensors}
    for name in (codes_name, SCALES):
        if name not in parts:
            raise ValueError(f"The checkpoint lacks {module}.{name}. Save or download it again.")
    factors = [spec for name, spec in parts.items() if name in (MULTIPLIER, DIVISOR)]

    format, width = _recognise(parts[codes_name], parts[SCALES], usual_format)
    if format == "nvfp4" and not factors:
        name = MULTIPLIER if codes_name == "weight" else DIVISOR
        raise ValueError(f"The checkpoint lacks {module}.{name}. Save or download it again.")
    are_numbers = all(spec.dtype in _FLOATS and math.prod(spec.shape) == 1 for spec in factors)
    if format is None or not are_numbers or len(factors) != (1 if format == "nvfp4" else 0):
        described = ", ".join(f"{name} as {spec.dtype} {spec.shape}" for name, spec in parts.items())
        raise ValueError(f"{module} has {described.replace('torch.', '')}, which hf_moe cannot read. {WAY_OUT}")
    companions = {name: tensors[name] for name in _COMPANIONS if name in tensors}
    return MatrixLayout(format, (parts[codes_name].shape[0], width), parts, companions)


def _recognise(codes: TensorSpec, scales: TensorSpec, usual_format: str | None) -> tuple[str | None, int]:
    """Return the format and the width of a matrix with these codes and scales. The format is None if none fits."""
    if len(codes.shape) != 2:
        return None, 0
    height, elements = codes.shape
    if codes.dtype == torch.uint8:
        for format, scales_dtype in (("nvfp4", fp8.E4M3), ("mxfp4", torch.uint8)):
            _, group = FORMATS[format].block
            if scales == (scales_dtype, (height, 2 * elements / group)):
                return format, 2 * elements
    elif codes.dtype == torch.int32 and scales.dtype in _FLOATS and len(scales.shape) == 2:
        width, (rows, groups) = 8 * elements, scales.shape
        if rows == height and groups and not width % (groups * int4.LARGE_GROUP):
            return "int4_g128", width
        if rows == height and groups and not width % (groups * int4.RUN):
            return "int4" if scales.dtype == torch.bfloat16 else "int4_f32", width
    elif codes.dtype == fp8.E4M3 and scales.dtype in _FLOATS:
        _, down, across = fp8.FP8.scales_shape((1, height, elements))
        in_blocks = scales.shape in ((down, across), (down, 1, across, 1))
        by_channel = scales.shape in ((), (1,), (1, 1), (height,), (height, 1))
        if in_blocks or by_channel:
            return "fp8" if in_blocks and (usual_format == "fp8" or not by_channel) else "fp8_channel", elements
    return None, 0


def new_layout(format: str, shape: tuple[int, ...]) -> MatrixLayout:
    """Return the layout in which an export writes a matrix in one of the `WRITTEN_FORMATS`."""
    height, width = shape
    groups, companions = (height, -(-width // FORMATS[format].block[1])), {}
    if format == "nvfp4":
        parts = {"weight": TensorSpec(torch.uint8, (height, width // 2)), SCALES: TensorSpec(fp8.E4M3, groups)}
        parts[MULTIPLIER] = TensorSpec(torch.float32, ())
    elif format == "fp8_channel":
        parts = {"weight": TensorSpec(fp8.E4M3, shape), SCALES: TensorSpec(torch.float32, groups)}
    else:
        parts = {"weight_packed": TensorSpec(torch.int32, (height, width // 8))}
        parts[SCALES], companions[SHAPE] = TensorSpec(torch.bfloat16, groups), TensorSpec(torch.int64, (2,))
    return MatrixLayout(format, (height, width), parts, companions)
