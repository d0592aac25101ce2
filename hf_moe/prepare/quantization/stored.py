"""Reads, from the headers of a published checkpoint, how each of a model's weights is stored, and checks that."""

import math
from typing import Any, NamedTuple

from safetensors import safe_open
from transformers import PreTrainedModel

from hf_moe.compat.quantization import destinations
from hf_moe.kernels.formats import Format, PublishedLayout

WAY_ROUND = "Load it with FineGrainedFP8Config(dequantize=True), and call quantize_experts."
_SHORT_SCALES_NAME = "scale"
"""DeepSeek-V4 stores the scales of `x.weight` as `x.scale`."""
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")


class StoredTensor(NamedTuple):
    key: str
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]


class Source(NamedTuple):
    """A tensor of the checkpoint that goes into one of the model's parameters, with its scales if it has any."""

    values: StoredTensor
    scales: StoredTensor | None
    converter: Any
    """What stacks, splits or transposes it on the way, or None."""

    @property
    def is_quantized(self) -> bool:
        return self.scales is not None or self.values.dtype not in _PLAIN_DTYPES


def find_sources(
    model: PreTrainedModel, files: list[str], conversions: list[Any], layout: PublishedLayout
) -> dict[str, list[Source]]:
    """Return the sources of the model's parameters, by the model's key. This reads no tensor."""
    stored, destination = read_headers(files), destinations(model, conversions)
    parameters = dict(model.named_parameters())
    sources: dict[str, list[Source]] = {}
    for values in stored.values():
        name = values.key.removesuffix(layout.codes_suffix)
        scales = stored.get(name + layout.scales_suffix)
        if scales is None and name.endswith(".weight") and values.dtype not in _PLAIN_DTYPES:
            scales = stored.get(name.removesuffix("weight") + _SHORT_SCALES_NAME)
        key, converter = destination(name)
        if key is not None and key in parameters:
            sources.setdefault(key, []).append(Source(values, scales, converter))
    return sources


def check_source(source: Source, format: Format, layout: PublishedLayout) -> None:
    """Raise unless `source` is stored in `format`, with one scale for each block."""
    (values, scales, _), name = source, source.values.key.removesuffix(layout.codes_suffix)
    if values.dtype != layout.codes_dtype or len(values.shape) < 2 + layout.codes_extra_axes:
        raise ValueError(
            f"{values.key} is stored as {values.dtype} {values.shape}, where {format.name} has matrices of "
            f"{layout.codes_dtype}. hf_moe cannot read that. Use the model's 16-bit source."
        )
    if scales is None:
        raise ValueError(f"The checkpoint lacks {name}{layout.scales_suffix}. Save or download it again.")
    if scales.dtype not in layout.scales_dtypes:
        raise ValueError(
            f"{scales.key} is stored as {scales.dtype}, where {format.name} has {' or '.join(layout.scales_dtypes)}. "
            "hf_moe cannot read that. Use the model's 16-bit source."
        )
    first_of_row = len(values.shape) - 1 - layout.codes_extra_axes
    *stack, height = values.shape[:first_of_row]
    width = math.prod(values.shape[first_of_row:]) * format.codes_per_element
    _, *blocks = format.scales_shape((1, height, width))
    if scales.shape != (*stack, *blocks):
        raise ValueError(
            f"{scales.key} is {scales.shape}, but a {height} by {width} weight in blocks of {format.block} needs "
            f"{(*stack, *blocks)}. The checkpoint does not match its config: use the model's 16-bit source."
        )


def check_complete(key: str, sources: list[Source], elements: int) -> None:
    """Raise unless the `sources` of a stacked weight hold so many `elements` between them."""
    if (found := sum(math.prod(source.values.shape) for source in sources)) != elements:
        raise ValueError(
            f"The checkpoint lacks part of {key}, or has too much: it holds {found:,} of the {elements:,} numbers that "
            "its config asks for. Save or download it again."
        )


def read_headers(files: list[str]) -> dict[str, StoredTensor]:
    """Return what the headers of these files say about each tensor, by its key."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError(
            "load_packed reads published weights only from safetensors files. Convert the checkpoint first."
        )
    stored = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (the file is no dict)
                header = file.get_slice(key)
                stored[key] = StoredTensor(key, header.get_dtype(), tuple(header.get_shape()))
    return stored
