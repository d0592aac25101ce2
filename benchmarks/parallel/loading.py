"""Measure the host's peak memory while a stock MoE loads: with offloaded experts, and on ranks. Needs Linux.

A peak is the rise in resident memory, which counts the pages of mapped files. All runs on the CPU, where every weight
is on the host, and each is read once after loading.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from local_ranks import on_ranks
from memory import peak_growth
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig
from transformers.utils.logging import disable_progress_bar

from hf_moe import ExpertQuantizationConfig, find_moe, load_moe, quantize_experts

SIZES = {"vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_experts": 32}
SMALL = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
LARGE = {"hidden_size": 512, "moe_intermediate_size": 384, "num_hidden_layers": 16}
CHECKPOINTS = {
    "bfloat16": ("plain", {}),
    "bfloat16, quantized to NF4 as it loads": ("plain", {"quantization_config": ExpertQuantizationConfig("nf4")}),
    "Saved in NF4": ("nf4", {}),
    "Published in FP8": ("fp8", {}),
}


def save(folder: Path, sizes: dict[str, int]) -> None:
    """Write one Qwen3-MoE in bfloat16, in NF4, and in block FP8 as Qwen publishes it."""
    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SIZES, **sizes)).bfloat16()
    model.save_pretrained(folder / "plain")
    quantize_experts(model, "nf4").save_pretrained(folder / "nf4")

    tensors = load_file(folder / "plain/model.safetensors")
    for key in [key for key in tensors if ".experts." in key]:
        tensors[f"{key}_scale_inv"] = torch.ones([length // 128 for length in tensors[key].shape])
        tensors[key] = tensors[key].to(torch.float8_e4m3fn)
    config = json.loads((folder / "plain/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "fp8").mkdir()
    (folder / "fp8/config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "fp8/model.safetensors", {"format": "pt"})


def measure(folder: Path, checkpoint: str, options: dict[str, Any]) -> tuple[float, float]:
    """Return this process's peak while it loads the `checkpoint`, and the size of all the model's experts, in MB."""
    sizes = []

    def load(parent: Path, _: int) -> PreTrainedModel:
        model = load_moe(parent / checkpoint, **options)
        for weight in model.parameters():  # A mapped file takes memory only once it is read.
            (weight.to_local() if isinstance(weight, DTensor) else weight).data.flatten().view(torch.uint8).max()
        sizes.append(sum(weight.nbytes for site in find_moe(model) for weight in site.experts.parameters()))
        return model

    return peak_growth(load, folder, 1), sizes[-1] / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="the value of expert_parallel_size")
    ranks = parser.parse_args().ranks
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        on_ranks(1, save, folder / "small", SMALL)
        on_ranks(1, save, folder / "large", LARGE)
        print(
            f"| Checkpoint | Experts, MB | One process | Offloaded | Over the experts | One of {ranks} ranks | Share |"
        )
        for name, (checkpoint, options) in CHECKPOINTS.items():
            ((alone, experts),) = on_ranks(1, measure, folder, checkpoint, options)
            ((offloaded, _),) = on_ranks(1, measure, folder, checkpoint, options | {"offload_experts": True})
            rank, _ = max(on_ranks(ranks, measure, folder, checkpoint, options | {"expert_parallel_size": ranks}))
            print(
                f"| {name} | {experts:.0f} | {alone:.0f} | {offloaded:.0f} | {offloaded / experts:.2f} | {rank:.0f} "
                f"| {rank / alone:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
