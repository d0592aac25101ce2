"""Time LoRA steps and generation of stock MoEs at their real size, with random weights, on one GPU.

A step is that of `Trainer(bf16=True, gradient_checkpointing=True)` on sequences of 2,048 tokens, with adapters on
attention and the experts. Generation leaves them unmerged, and a token's time leaves out the prompt's. "peft" runs
Transformers' default experts, "hf_moe" is that after `prepare_moe`, and "compiled" after `prepare_moe(compile=True)`.
"offloaded" is "compiled" after `offload_experts`.

    python benchmarks/lora_models.py qwen3-30b --ways peft compiled
    python benchmarks/lora_models.py gpt-oss-120b --ways hf_moe --format mxfp4 --rank 4 --tokens 2048 --cap 78
    python benchmarks/lora_models.py qwen3-30b --ways offloaded --format nf4 --rank 4 --tokens 16384 --cap 11
"""

import argparse
import copy
import gc
import resource
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from timing import generator, seconds_of, stepper
from transformers import AutoConfig, AutoModelForCausalLM

from hf_moe import offload_experts, prepare_moe, quantize_experts

LENGTH, NEW_TOKENS = 2048, 8
QWEN3 = {"head_dim": 128, "norm_topk_prob": True}
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {  # the type, the depth, and where else it differs from its type
    "qwen3-30b": ("qwen3_moe", 48, QWEN3),
    "qwen3-235b": (
        "qwen3_moe",
        94,
        QWEN3 | {"hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536},
    ),
    "gpt-oss-20b": ("gpt_oss", 24, {"num_local_experts": 32}),
    "gpt-oss-120b": ("gpt_oss", 36, {"num_local_experts": 128}),
}
WAYS = ["peft", "hf_moe", "compiled", "offloaded"]


def build(name: str, format: str | None, on_host: bool = False) -> Any:
    """Draw two blocks, quantize them if asked, and repeat them, since the largest model does not fit in 16 bits.

    `on_host`, the repeats share their experts' memory until `offload_experts` gives each its place.
    """
    model_type, depth, sizes = MODELS[name]
    with torch.device("cuda"):
        config = AutoConfig.for_model(model_type, num_hidden_layers=2, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Random layers send all tokens to the same experts. Large embeddings make the token decide, as in a trained model.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=100)
    model = quantize_experts(model, format) if format else model
    blocks, config = model.model.layers, model.config
    if on_host:
        model.cpu()
    for number in range(2, depth):
        shared = {id(w): type(w)(w.data, False) for w in blocks[number % 2].mlp.experts.parameters() if on_host}
        blocks.append(copy.deepcopy(blocks[number % 2], shared | {id(config): config}))
    for number, block in enumerate(blocks):
        block.self_attn.layer_idx = number
    config.num_hidden_layers = depth
    if hasattr(config, "layer_types"):
        config.layer_types *= depth // 2
    return model


def adapt(model: Any, rank: int) -> Any:
    """Put LoRA on attention and on the experts, and turn gradient checkpointing on."""
    model.gradient_checkpointing_enable()
    attention, experts = [f"{letter}_proj" for letter in "qkvo"], ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=rank, task_type="CAUSAL_LM", target_modules=attention, target_parameters=experts)
    return get_peft_model(model, lora)


def measure(model: Any, token_counts: list[int], length: int) -> Iterator[str]:
    for tokens in token_counts:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step = stepper(model, torch.randint(model.config.vocab_size, (tokens // length, length), device="cuda"))
        first, _, *later = (seconds_of(step) for _ in range(5))
        time, peak = 1e3 * statistics.median(later), torch.cuda.max_memory_allocated() / 2**30
        yield f"{tokens} tokens: step {time:.0f} ms, the first {first:.1f} s, peak {peak:.1f} GiB"
        yield f"the host's peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
        del step
    runs = [generator(model.eval(), count) for count in (1, 1 + NEW_TOKENS)]
    prompt, whole = (min(seconds_of(run) for _ in range(3)) for run in runs)
    yield f"a token: {1e3 * (whole - prompt) / NEW_TOKENS:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--ways", nargs="+", default=WAYS[:3], choices=WAYS)
    parser.add_argument("--format", choices=["nf4", "mxfp4", "fp8"], help="quantize the experts; not for peft")
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048, 16384], help="multiples of --length")
    parser.add_argument("--length", type=int, default=LENGTH, help="tokens in a row")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that the process may use, as on a smaller card")
    parser.add_argument("--keep", type=float, default=0, help="GiB of offloaded experts that stay on the card")
    args = parser.parse_args()
    if args.format and "peft" in args.ways:
        parser.error("plain PEFT cannot train through quantized experts. Leave it out of --ways.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if args.cap:
        torch.cuda.set_per_process_memory_fraction(args.cap * 2**30 / torch.cuda.mem_get_info()[1])
    model = adapt(build(args.model, args.format, on_host=args.ways == ["offloaded"]), args.rank)
    for way in sorted(args.ways, key=WAYS.index):  # each prepares the model further
        if way != "peft":
            prepare_moe(model, compile=way != "hf_moe")
        if way == "offloaded":
            offload_experts(model, args.keep).cuda()
        for line in measure(model, args.tokens, args.length):
            print(f"{args.model} {args.format or 'bf16'} {way:10}{line}", flush=True)


if __name__ == "__main__":
    main()
