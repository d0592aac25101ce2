"""Choosing the key, the shape and the format of each weight that an export writes, and saying so in its config."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_moe.compat.conversions import Conversion, find_conversions, kept_in_float32, saved_shapes
from hf_moe.kernels.formats import FORMATS, fp8, int4, mxfp4
from hf_moe.prepare.quantization.toolkits import settings as toolkits
from hf_moe.prepare.quantization.toolkits.layouts import is_for_serving, new_layout
from hf_moe.storage.rewriting.encodings import BlockFp8, Encoding, Mxfp4Blocks, Mxfp4Rows, Plain, Shape, StoredWeight
from hf_moe.storage.rewriting.recognition import PUBLISHED_METHODS
from hf_moe.storage.rewriting.stored_model import StoredModel
from hf_moe.storage.rewriting.toolkit_matrix import ToolkitMatrix

Weights = dict[str, StoredWeight]

# Servers join each of these sets of projections into one matrix, which must be quantized as a whole or not at all.
_JOINED = (r"[qkv]_proj", r"(gate|up)_proj", r"q_a_proj|kv_a_proj_with_mqa", r"in_proj_(qkv|z)")
_GPT_OSS_PLAIN = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


class Plan(NamedTuple):
    weights: Weights
    quantization: dict[str, Any] | None
    """The `quantization_config` for config.json."""

    @property
    def formats(self) -> set[str]:
        return {format for weight in self.weights.values() if (format := weight.encoding.format)}


def plan_weights(
    source: StoredModel, changed: Collection[str], model: PreTrainedModel, dtype: torch.dtype | None, format: str | None
) -> Plan:
    """Plan an export of `source`. What needs no other layout keeps the one that it has, and so is copied.

    Args:
        source: The base.
        changed: The parameters that get new values.
        model: The structure of the model to write. It may have another head, or more tokens, than the base.
        dtype: The dtype that the user asked for, if any.
        format: The format that the user asked for the routed experts, if any.
    """
    is_published = source.quantization.get("quant_method") in PUBLISHED_METHODS
    own_formats = {own for name in source.stacks if (own := source.format_of(name))}
    own_formats |= {own.partition("_")[0] for own in own_formats}  # "int4" stands for the base's kind of INT4 too
    by_default = format is None and dtype is None and not any(name in changed for name in source.stacks)
    keeps_format = is_published and (by_default or (format is not None and format in own_formats))

    weights = _plain_weights(source, _shapes(source, model, keeps_format), changed, model, dtype)
    if keeps_format:
        quantized = {
            key: _as_stored(source, weight) for key, weight in source.weights.items() if weight.encoding.format
        }
        # Unless the user asks for it, what the adapter changed is not quantized again.
        expanded = _with_joined(_keys_of(source, changed), quantized) if format is None else set()
        weights |= {key: weight for key, weight in quantized.items() if key not in expanded}
        new = [key for key in weights if key in expanded or key not in source.weights]
        return Plan(weights, _with_plain_modules(source.quantization, _module_names(new, weights)))
    if format is None:
        return Plan(weights, None)

    for conversion in find_conversions(model, {key: weight.shape for key, weight in weights.items()}):
        if conversion.names[0] in source.stacks:
            quantized = dict(_quantized_experts(conversion, weights, model, format))
            for key in conversion.all_keys:
                del weights[key]
            weights |= quantized
    return Plan(weights, _quantization_config(weights, model))


def _as_stored(source: StoredModel, weight: StoredWeight) -> StoredWeight:
    """Return the layout of a quantized `weight` of `source`. A stack whose scales are all one keeps them so."""
    shape, encoding = weight
    if isinstance(encoding, BlockFp8) and len(shape) == 3:
        scales = fp8.scale_values(source.checkpoint.read(encoding.scale_key))
        return StoredWeight(shape, replace(encoding, unscaled=bool((scales == 1).all())))
    return weight


def _shapes(source: StoredModel, model: PreTrainedModel, keeps_format: bool) -> dict[str, Shape]:
    """Return the keys and shapes under which the export has the weights of `source`."""
    shapes = {key: weight.shape for key, weight in source.weights.items()}
    if source.is_own_format:
        stored = [name for name in model.state_dict() if source.stores(name)]
        return {key: shapes[key] for key in source.unknown} | saved_shapes(model, stored)
    if keeps_format or not source.quantization:
        return shapes
    # The rest of the base's quantization goes with its format: scales for activations, and stacks that it has split.
    split = [conversion for conversion in source.conversions if conversion.is_ours]
    dropped = {*filter(is_for_serving, source.unknown), *(key for conversion in split for key in conversion.all_keys)}
    stacks = saved_shapes(model, [conversion.names[0] for conversion in split])
    return {key: shape for key, shape in shapes.items() if key not in dropped} | stacks


def _plain_weights(
    source: StoredModel,
    shapes: dict[str, Shape],
    changed: Collection[str],
    model: PreTrainedModel,
    dtype: torch.dtype | None,
) -> Weights:
    """Return every weight of the export, unquantized. The base's weights have these `shapes` in it."""
    state, ties = model.state_dict(), model.all_tied_weights_keys
    untied = [name for name in source.model.all_tied_weights_keys if name not in ties]
    if new := [
        name for name in state if not source.stores(name) and (name in untied or not source.conversion_of(name))
    ]:
        shapes |= saved_shapes(model, new)

    names: dict[str, str] = {}  # by key
    for conversion in find_conversions(model, shapes):
        names |= dict.fromkeys(conversion.all_keys, name := conversion.names[0])
        if name in changed and state[name].shape != source.shapes.get(name):  # tokens were added
            (shapes[conversion.all_keys[0]],) = saved_shapes(model, [name]).values()
    return {key: StoredWeight(shape, _plain(source, key, names.get(key, key), dtype)) for key, shape in shapes.items()}


def _plain(source: StoredModel, key: str, name: str, dtype: torch.dtype | None) -> Plain:
    """Return the dtype in which to write the weight `key`, which holds the parameter `name`."""
    if key not in source.weights and source.conversion_of(name):
        key = source.key_of(name)
    stored = source.weights[key].encoding if key in source.weights else None
    if not isinstance(stored, Plain):
        return Plain(dtype or source.dtype)
    # A checkpoint holds a few tensors wider than the rest, such as a router's bias, because they need it.
    needs_width = stored.dtype.itemsize > source.dtype.itemsize or kept_in_float32(source.model, name)
    if dtype is None or not stored.dtype.is_floating_point or (needs_width and dtype.itemsize < stored.dtype.itemsize):
        return stored
    return Plain(dtype)


def _quantized_experts(
    conversion: Conversion, weights: Weights, model: PreTrainedModel, format: str
) -> Iterator[tuple[str, StoredWeight]]:
    """Yield the weights that hold one stack of experts in `format`, in a layout that Transformers can load."""
    name, first_key = conversion.names[0], conversion.all_keys[0]
    shapes = {key: weights[key].shape for key in conversion.all_keys}
    if len(shapes) == 1 and len(apart := saved_shapes(model, [name])) > 1:  # The family also has a key for each expert.
        prefix, _, _ = first_key.partition(".experts.")
        shapes = {f"{prefix}.experts.{key.partition('.experts.')[2]}": shape for key, shape in apart.items()}

    if all(len(shape) == 2 for shape in shapes.values()):
        for key, shape in shapes.items():
            _check_shape(shape, shape[1], format)
            yield key, StoredWeight(shape, _matrix_encoding(key, shape, format))
        return

    # Transformers finds the scales of a stack only beside the parameter's own name.
    path, _, attribute = name.rpartition(".")
    module, shape = model.get_submodule(path), shapes[first_key]
    key = first_key if first_key.endswith(f".experts.{attribute}") else name
    can_be = {
        "fp8": not (module.is_transposed or module.has_bias) and (key == first_key or conversion.converter is None),
        "mxfp4": module.has_gate and not conversion.is_matched,  # A recipe would also take the blocks and the scales.
    }
    if len(shapes) > 1 or not can_be.get(format):
        others = [f"--quantize {other}" for other in can_be if can_be[other] and len(shapes) == 1]
        raise ValueError(
            f"Transformers loads no {model.config.model_type} model with experts in {format}. "
            f"{f'Use {others[0]}' if others else 'Leave --quantize out'}."
        )
    _check_shape(shape[1:], shape[1], format)
    # Without a GPU for FP8, Transformers casts a stack's codes and passes over their scales, so those must be one.
    encoding: Encoding = BlockFp8(f"{key}_scale_inv", unscaled=True) if format == "fp8" else Mxfp4Blocks()
    yield key, StoredWeight(shape, encoding)


def _matrix_encoding(key: str, shape: Shape, format: str) -> Encoding:
    """Return the usual layout of one expert's matrix in `format`."""
    if format in toolkits.WRITTEN_FORMATS:
        return ToolkitMatrix(new_layout(format, shape))
    return BlockFp8(f"{key}_scale_inv") if format == "fp8" else Mxfp4Rows(f"{key.removesuffix('.weight')}.scale")


def _check_shape(matrix: Shape, blocked_side: int, format: str) -> None:
    """Raise unless the blocks of `format` tile the matrix. Transformers works their size out by dividing."""
    if format == "fp8":
        multiple, fits = fp8.BLOCK, all(side < fp8.BLOCK or side % fp8.BLOCK == 0 for side in matrix)
    else:
        multiple = int4.LARGE_GROUP if format == "int4_g128" else FORMATS[format].width_multiple
        fits = blocked_side % multiple == 0
    if not fits:
        raise ValueError(
            f"--quantize {format} needs widths that are multiples of {multiple}, but an expert has a matrix of "
            f"{matrix[0]} by {matrix[1]}. Choose another format, or leave --quantize out."
        )


def _quantization_config(weights: Weights, model: PreTrainedModel) -> dict[str, Any]:
    """Return the `quantization_config` of a checkpoint in which only the routed experts are quantized."""
    encoding = next(weight.encoding for weight in weights.values() if weight.encoding.format)
    published = {name: dict(record.published.config) for name, record in FORMATS.items() if record.published}
    if isinstance(encoding, Mxfp4Blocks):  # Transformers runs this layout only in gpt-oss, and must expand any other.
        is_gpt_oss = model.config.model_type == "gpt_oss"
        return published["mxfp4"] | ({"modules_to_not_convert": _GPT_OSS_PLAIN} if is_gpt_oss else {"dequantize": True})
    if isinstance(encoding, ToolkitMatrix):
        config = toolkits.new_settings(encoding.format)
    else:
        config = published["fp8"] | (mxfp4.DEEPSEEK_V4_LAYOUT.config if encoding.format == "mxfp4" else {})
    plain = [key for key, weight in weights.items() if not weight.encoding.format]
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return _with_plain_modules(config, [*_module_names(plain, weights), *linear])


def _with_plain_modules(config: dict[str, Any], modules: list[str]) -> dict[str, Any]:
    """Add `modules` to those that `config` calls unquantized. Without such a list, the head is left out by default."""
    if modules and config["quant_method"] in toolkits.METHODS:
        return toolkits.with_plain_modules(config, modules)
    if not modules or config["quant_method"] != "fp8":
        return config
    lists = [name for name in ("modules_to_not_convert", "ignored_layers") if config.get(name)]
    listed = {name: [*(config.get(name) or ["lm_head"]), *modules] for name in lists or ["modules_to_not_convert"]}
    return config | {name: list(dict.fromkeys(names)) for name, names in listed.items()}


def _module_names(keys: Collection[str], weights: Weights) -> list[str]:
    """Return the modules that have the matrices, and the stacks of matrices, among these weights."""
    matrices = [key for key in keys if len(weights[key].shape) == (2 if key.endswith(".weight") else 3)]
    return [key.rpartition(".")[0] for key in matrices if key.endswith(".weight") or ".experts." in key]


def _keys_of(source: StoredModel, names: Collection[str]) -> list[str]:
    return [key for name in names if (conversion := source.conversion_of(name)) for key in conversion.all_keys]


def _with_joined(keys: list[str], candidates: Collection[str]) -> set[str]:
    """Return the `candidates` that are among `keys`, or that a server joins to one of them."""

    def joined_name(key: str) -> str:
        for number, pattern in enumerate(_JOINED):
            key = re.sub(rf"\.({pattern})\.weight$", f".{number}", key)
        return key

    wanted = set(map(joined_name, keys))
    return {key for key in candidates if joined_name(key) in wanted}
