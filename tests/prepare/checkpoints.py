"""A tiny checkpoint of each kind that the experts can be loaded from, with the options that load it."""

import torch

from hf_moe import ExpertQuantizationConfig, quantize_experts
from tests.helpers import perturb
from tests.prepare.experts.models import build
from tests.prepare.quantization import toolkits
from tests.prepare.quantization.publishing import publish

KINDS = {
    "a key for each expert": ("qwen3_moe", None, None),
    "stacked, with biases": ("gpt_oss", None, None),
    "converted": ("gpt2", None, None),
    "quantized on load": ("deepseek_v3", None, "nf4"),
    "transposed, quantized on load": ("gpt_oss", None, "mxfp4"),
    "converted, quantized on load": ("gpt2", None, "fp8"),
    "saved quantized": ("mixtral", "nf4", None),
    "published in FP8": ("qwen3_moe", "published", None),
    "published in MXFP4": ("gpt_oss", "published", None),
    "published by ModelOpt": ("qwen3_moe", "modelopt-nvfp4", None),
    "published in INT4": ("deepseek_v3", "int4", None),
}


def write_checkpoint(kind, folder):
    """Write the checkpoint, and return the options of `load_moe` for it."""
    name, stored, on_load = KINDS[kind]
    if stored == "published":
        publish(name, folder)
    elif stored in toolkits.LAYOUTS:
        toolkits.publish(stored, folder, build(name), lambda key, _: "experts." in key or "o_proj" in key)
    else:
        model = perturb(build(name))  # A converted model's experts start out alike.
        (quantize_experts(model, stored) if stored else model).save_pretrained(folder, max_shard_size="300KB")
    return {"dtype": torch.float32} | ({"quantization_config": ExpertQuantizationConfig(on_load)} if on_load else {})
