"""Writes tiny checkpoints as compressed-tensors and ModelOpt do. check_publishers.py holds these against their code.

Each `as_` function returns a weight's tensors and their values. Every matrix and block gets a scale unlike its
neighbours', so that a mix-up shows, and none is the scale that hf_moe would choose.
"""

import json
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from tests.prepare.experts.models import build
from tests.prepare.quantization.publishing import as_fp8, is_projection, publish_model, write

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def _loose(largest):
    return largest * (1 + 0.3 * torch.rand(largest.shape))


def _largest(weight, group):
    return _loose(weight.unflatten(1, (-1, group)).abs().amax(2))


def _named(key, **tensors):
    return {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}


def _e2m1(weight, steps):
    codes = (weight / steps).unsqueeze(2).sub(E2M1).abs().argmin(2)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes] * steps


def as_modelopt_nvfp4(key, weight):
    factor = _loose(1.3 * weight.abs().max()) / (6 * 448)
    scales = (_largest(weight, 16) / (6 * factor)).to(E4M3)
    codes, values = _e2m1(weight, (scales.float() * factor).repeat_interleave(16, 1))
    return _named(key, weight=codes, weight_scale=scales, weight_scale_2=factor, input_scale=torch.rand(())), values


def as_nvfp4(key, weight):
    factor = 6 * 448 / _loose(1.3 * weight.abs().max().reshape(1))
    scales = (_largest(weight, 16) * factor / 6).to(E4M3)
    codes, values = _e2m1(weight, (scales.float() / factor).repeat_interleave(16, 1))
    others = {"weight_global_scale": factor, "input_global_scale": torch.rand(1)}
    return _named(key, weight_packed=codes, weight_scale=scales, **others), values


def as_mxfp4(key, weight):
    exponents = (_largest(weight, 32) / 6).log2().ceil()
    codes, values = _e2m1(weight, exponents.exp2().repeat_interleave(32, 1))
    return _named(key, weight_packed=codes, weight_scale=(exponents + 127).to(torch.uint8)), values


def as_int4(key, weight, group=32, dtype=torch.bfloat16):
    scales = (_largest(weight, group) / 8.5).to(dtype)
    steps = scales.float().repeat_interleave(group, 1)
    integers = (weight / steps).round().clamp(-8, 7).long()
    words = ((integers + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)
    return _named(
        key, weight_packed=words, weight_scale=scales, weight_shape=torch.tensor(weight.shape)
    ), integers * steps


def as_fp8_by_channel(key, weight):
    scales = (_largest(weight, weight.shape[1]) / 448).bfloat16()
    codes = (weight / scales).clamp(-448, 448).to(E4M3)
    return _named(key, weight=codes, weight_scale=scales), codes.float() * scales


def as_fp8_by_tensor(key, weight):
    scale = _loose(weight.abs().max()) / 448
    codes = (weight / scale).to(E4M3)
    return _named(key, weight=codes, weight_scale=scale, input_scale=torch.rand(())), codes.float() * scale


def as_fp8_in_blocks(key, weight):
    tensors, values = as_fp8(key, weight)
    return {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}, values


def as_modelopt_mixed(key, weight):
    return (as_modelopt_nvfp4 if ".experts." in key else as_fp8_by_tensor)(key, weight)


def compressed_tensors(packing, **weights):
    scheme = {"targets": ["Linear"], "weights": {"symmetric": True, "dynamic": False, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def int4_settings(group, **others):
    return compressed_tensors("pack-quantized", type="int", num_bits=4, strategy="group", group_size=group, **others)


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **others}


class Layout(NamedTuple):
    format: str
    encode: object
    settings: dict


_FLOAT4, _FLOAT8 = ({"type": "float", "num_bits": bits} for bits in (4, 8))
_MIXED = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"},
}
LAYOUTS = {
    "modelopt-nvfp4": Layout("nvfp4", as_modelopt_nvfp4, modelopt("NVFP4")),
    "modelopt-mixed": Layout("nvfp4", as_modelopt_mixed, modelopt("MIXED_PRECISION", quantized_layers=_MIXED)),
    "modelopt-fp8": Layout("fp8_channel", as_fp8_by_tensor, modelopt("FP8")),
    "nvfp4": Layout(
        "nvfp4", as_nvfp4, compressed_tensors("nvfp4-pack-quantized", **_FLOAT4, strategy="tensor_group", group_size=16)
    ),
    "mxfp4": Layout(
        "mxfp4", as_mxfp4, compressed_tensors("mxfp4-pack-quantized", **_FLOAT4, strategy="group", group_size=32)
    ),
    "int4": Layout("int4", as_int4, int4_settings(32)),
    "int4-in-64": Layout("int4", partial(as_int4, group=64), int4_settings(64)),
    "int4-in-128": Layout("int4_g128", partial(as_int4, group=128), int4_settings(128)),
    "int4-float16": Layout("int4_f32", partial(as_int4, dtype=torch.float16), int4_settings(32)),
    "fp8-by-channel": Layout(
        "fp8_channel", as_fp8_by_channel, compressed_tensors("float-quantized", **_FLOAT8, strategy="channel")
    ),
    "fp8-in-blocks": Layout(
        "fp8",
        as_fp8_in_blocks,
        compressed_tensors("float-quantized", **_FLOAT8, strategy="block", block_structure=[128, 128]),
    ),
}
WIDTHS = {"hidden_size": 128, "moe_intermediate_size": 256}


def with_cache_scales(tensors):
    modules = [key.removesuffix("weight") for key in tensors if key.endswith("k_proj.weight")]
    return tensors | {f"{module}k_scale": torch.rand(()) for module in modules}


def publish(layout, folder, model=None, chosen=is_projection, change=with_cache_scales):
    """Write a checkpoint with all its linear layers in one of the `LAYOUTS`. Return the values that it holds."""
    _, encode, settings = LAYOUTS[layout]
    return publish_model(model or build("qwen3_moe", **WIDTHS), folder, encode, chosen, settings, change)


def move_settings_to_modelopts_file(folder):
    config = json.loads((folder / "config.json").read_text())
    stated = config.pop("quantization_config")
    settings = {"quant_algo": stated["quant_algo"], "kv_cache_quant_algo": "FP8", "exclude_modules": stated["ignore"]}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    (folder / "config.json").write_text(json.dumps(config))


def split_stacks(folder, encode):
    """Quantize the stacks of experts in a plain checkpoint, with a key for each expert. Return their values by key."""
    tensors, values = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack, (prefix, _, name) = tensors.pop(key), key.rpartition(".")
        names, rows = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name], []
        for expert, matrix in enumerate(stack.float()):
            for projection, part in zip(names, matrix.chunk(len(names)), strict=True):
                stored, decoded = encode(f"{prefix}.{expert}.{projection}.weight", part)
                tensors |= stored
                rows.append(decoded)
        values[key] = torch.cat(rows).view(stack.shape).to(stack.dtype)
    write(folder, tensors)
    return values
