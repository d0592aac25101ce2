"""What the `quantization_config` of compressed-tensors or ModelOpt says: reading it, and writing one."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from hf_moe.compat.saving import MISSING_FILE_IS_NONE
from hf_moe.kernels.formats import fp8, int4, mxfp4, nvfp4
from hf_moe.prepare.quantization.config import MODELOPT, stated_quantization

Settings = dict[str, Any]

COMPRESSED_TENSORS = "compressed-tensors"
METHODS = (COMPRESSED_TENSORS, MODELOPT)
MODELOPT_FILE = "hf_quant_config.json"
"""ModelOpt writes its settings here. Some of its checkpoints do not repeat them in config.json."""
WAY_OUT = "Use the model's 16-bit source, or a copy in NVFP4, FP8 or symmetric INT4."

_MODELOPT_FORMATS = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], "nvfp4"),
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], "fp8_channel"),
    "FP8_PB_WO": "fp8",
}
_FLOAT4_FORMATS = {nvfp4.BLOCK: "nvfp4", mxfp4.BLOCK: "mxfp4"}  # by the size of a group
_FILE_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "proxies")

# For each format that an export writes as compressed-tensors does: its packing, and what is said of its weights.
_WRITTEN: dict[str, tuple[str, Settings]] = {
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}),
    "int4_g128": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}),
    "fp8_channel": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
}
WRITTEN_FORMATS = ("nvfp4", *_WRITTEN)
"""The formats that an export can write anew. NVFP4 gets ModelOpt's layout, which Transformers refuses. It would load
that of compressed-tensors without the experts' `weight_global_scale`, and without a word (5.17 to 5.27)."""
_FP8_BY_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "symmetric": True, "dynamic": True}


def with_modelopt_file(config: PreTrainedConfig, name: str | os.PathLike[str], **options: Any) -> PreTrainedConfig:
    """Return `config`, after giving it the settings in the model's `MODELOPT_FILE` if it states no quantization.

    Transformers passes over that file, and would take FP8 codes for the weights. `options` are for `from_pretrained`.
    """
    if stated_quantization(config):
        return config
    place = {option: value for option, value in options.items() if option in _FILE_OPTIONS and value}
    if file := cached_file(name, MODELOPT_FILE, **place, **MISSING_FILE_IS_NONE):
        try:
            settings = json.loads(Path(file).read_bytes())["quantization"]
            if settings["quant_algo"]:  # otherwise only the cache of keys and values is quantized
                config.quantization_config = settings | {"quant_method": MODELOPT}
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"The {MODELOPT_FILE} of {name} is damaged ({error!r}). Download it again.") from error
    return config


def experts_format(stated: Settings) -> str | None:
    """Return the format that these settings give the routed experts, or None if they quantize no weight at all.

    It raises if hf_moe cannot read the checkpoint. The tensors have the last word: they may hold INT4 with scales
    that are wider than this format's.
    """
    if stated["quant_method"] == MODELOPT:
        return _modelopt_format(stated) if stated.get("quant_algo") else None
    if stated.get("transform_config"):
        raise ValueError(f"This checkpoint's weights are rotated by its transform_config. {WAY_OUT}")
    if (sparsity := (stated.get("sparsity_config") or {}).get("format")) not in (None, "dense"):
        raise ValueError(f"This checkpoint's weights are stored as {sparsity!r}, which hf_moe cannot read. {WAY_OUT}")
    schemes = [scheme for scheme in (stated.get("config_groups") or {}).values() if scheme.get("weights")]
    if not schemes:
        return None
    return _scheme_format(max(schemes, key=lambda scheme: _aim_at_experts(scheme.get("targets") or ()))["weights"])


def _modelopt_format(stated: Settings) -> str:
    algorithm = stated.get("quant_algo")
    if layers := stated.get("quantized_layers"):  # mixed precision
        algorithm = layers[max(layers, key=lambda name: _aim_at_experts([name]))].get("quant_algo")
    if algorithm not in _MODELOPT_FORMATS:
        raise ValueError(f"ModelOpt has quantized these experts as {algorithm}, which hf_moe cannot read. {WAY_OUT}")
    return _MODELOPT_FORMATS[algorithm]


def _aim_at_experts(targets: Collection[str]) -> tuple[bool, ...]:
    """Return a key by which the targets that are most surely the routed experts sort last."""
    names = " ".join(targets).replace("shared_expert", "")
    return "experts" in names, "Linear" in targets, "mlp" in names or "down_proj" in names


def _scheme_format(weights: Settings) -> str:
    """Return the format of the weights that one of compressed-tensors' schemes describes."""
    kind, group = (weights.get("type", "int"), weights.get("num_bits", 8)), weights.get("group_size") or 0
    if weights.get("symmetric") is False:
        raise ValueError(f"These experts are quantized with zero points (symmetric: false). {WAY_OUT}")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise ValueError(f"The groups of these experts are out of order (actorder: {weights['actorder']}). {WAY_OUT}")
    if kind == ("float", 4) and group in _FLOAT4_FORMATS:
        return _FLOAT4_FORMATS[group]
    if kind == ("int", 4) and group > 0 and not group % int4.RUN:
        return "int4" if group % int4.LARGE_GROUP else "int4_g128"
    if kind == ("float", 8) and weights.get("strategy") == "block":
        if tuple(weights.get("block_structure") or ()) == fp8.FP8.block:
            return "fp8"
    elif kind == ("float", 8) and group <= 0:
        return "fp8_channel"
    known = ("type", "num_bits", "strategy", "group_size", "block_structure")
    described = ", ".join(f"{name}={weights[name]}" for name in known if weights.get(name))
    raise ValueError(f"These experts are quantized with {described}, which hf_moe cannot read. {WAY_OUT}")


def new_settings(format: str) -> Settings:
    """Return the settings for linear layers in one of the `WRITTEN_FORMATS`.

    Scales for activations would need calibration, so those stay in 16 bits, or for FP8 are scaled as they come.
    """
    if format == "nvfp4":
        weights = {"type": "float", "num_bits": 4, "group_size": nvfp4.BLOCK, "dynamic": False}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {
            "quant_method": MODELOPT,
            "quant_algo": "W4A16_NVFP4",
            "group_size": nvfp4.BLOCK,
            "config_groups": groups,
        }
    packing, weights = _WRITTEN[format]
    scheme = {
        "targets": ["Linear"],
        "format": packing,
        "weights": weights | {"symmetric": True, "dynamic": False},
        "input_activations": _FP8_BY_TOKEN if format == "fp8_channel" else None,
    }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
    }


def with_plain_modules(settings: Settings, modules: Collection[str]) -> Settings:
    """Return `settings`, in the form of config.json or of the `MODELOPT_FILE`, with these `modules` unquantized."""
    lists: list[str] = [name for name in ("ignore", "exclude_modules") if name in settings]
    default = "ignore" if "config_groups" in settings else "exclude_modules"
    changed: Settings = {name: [*dict.fromkeys([*(settings.get(name) or ()), *modules])] for name in lists or [default]}
    if layers := settings.get("quantized_layers"):
        changed["quantized_layers"] = {name: scheme for name, scheme in layers.items() if name not in modules}
    return settings | changed


def modelopt_file(settings: Settings, original: Settings | None) -> Settings:
    """Return the contents of the `MODELOPT_FILE` for these `settings`. It keeps what holds of the `original`."""
    if original is None or original["quantization"]["quant_algo"] != settings["quant_algo"]:
        cache = "FP8" if isinstance(scheme := settings.get("kv_cache_scheme"), dict) else scheme
        kept = {name: settings[name] for name in ("quant_algo", "group_size", "quantized_layers") if name in settings}
        original = {"quantization": kept | {"kv_cache_quant_algo": cache}}
    plain = settings.get("ignore") or settings.get("exclude_modules") or ()
    return original | {"quantization": with_plain_modules(original["quantization"], plain)}
