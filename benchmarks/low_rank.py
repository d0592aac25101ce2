"""A training step with low-rank experts against fully fine-tuning the dense model, on one GPU.

The model is half of Llama 3.2 1B's layers, with random weights. A step is what `Trainer(bf16=True)` does with 8 x 1024
tokens: float32 weights, bf16 autocast, clipping and fused AdamW.
"""

import argparse
import gc
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from hf_moe import MoEConfig, convert_to_moe

SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


def measure(model: PreTrainedModel, steps: int = 7, warm: int = 3) -> tuple[float, float]:
    """The median step in milliseconds, and the peak of memory in GB."""
    ids = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(warm + steps):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm:]) * 1e3, torch.cuda.max_memory_allocated() / 2**30


def build(config: MoEConfig | None) -> PreTrainedModel:
    gc.collect()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES))
    return model if config is None else convert_to_moe(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, nargs="+", default=[8])
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), "\n| Model | Step, ms | Times dense | Peak, GB |")
    dense_time, peak = measure(build(None))
    print(f"| Dense | {dense_time:.1f} | 1.00 | {peak:.1f} |")
    for count in args.experts:
        step, peak = measure(build(MoEConfig(num_experts=count, expert_rank=args.rank)))
        print(f"| {count} experts of rank {args.rank} | {step:.1f} | {step / dense_time:.2f} | {peak:.1f} |")


if __name__ == "__main__":
    main()
