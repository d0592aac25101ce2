"""Time LoRA on the frozen experts of one stock layer, on one GPU.

The adapters have rank 16 and are in float32, on a bfloat16 base under autocast. Tokens and their routing go in; the
gradients of both and of the adapters come out. "cublas" does only the four frozen matrix products, on experts that are
equally loaded. "peft" is PEFT on Transformers' default experts. "hf_moe" is that after `prepare_moe`, and the formats
after `quantize_experts` too. The peak is what a call needs beside the weights and its inputs.

    python benchmarks/lora.py qwen3-30b mixtral
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from timing import race
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from hf_moe import prepare_moe, quantize_experts
from hf_moe.kernels.formats import FORMATS


class Shape(NamedTuple):
    model_type: str
    tokens: int
    hidden: int
    inner: int
    experts: int
    k: int


SHAPES = {
    "qwen3-30b": Shape("qwen3_moe", 16384, 2048, 768, 128, 8),
    "qwen3-30b-short": Shape("qwen3_moe", 2048, 2048, 768, 128, 8),
    "gpt-oss-20b": Shape("gpt_oss", 8192, 2880, 2880, 32, 4),
    "mixtral": Shape("mixtral", 8192, 4096, 14336, 8, 2),
}


def adapted_experts(shape: Shape, way: str) -> nn.Module:
    config = AutoConfig.for_model(shape.model_type, num_hidden_layers=1, vocab_size=256, hidden_size=shape.hidden)
    config.intermediate_size = config.moe_intermediate_size = shape.inner
    config.num_local_experts, config.num_experts_per_tok = shape.experts, shape.k
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=16, target_modules=[], target_parameters=targets, init_lora_weights=False)
    wrapped = get_peft_model(quantize_experts(model, way) if way in FORMATS else model, lora)
    if way != "peft":
        prepare_moe(wrapped)
    return model.model.layers[0].mlp.experts


def bare_products(shape: Shape) -> Callable[[], None]:
    draw, rows = partial(torch.randn, shape.experts, dtype=torch.bfloat16), shape.tokens * shape.k // shape.experts
    widths = [(shape.hidden, 2 * shape.inner), (shape.inner, shape.hidden)]
    projections = [(draw(rows, m), draw(n, m), draw(rows, n)) for m, n in widths]

    def run() -> None:
        for x, weight, dy in projections:
            torch.bmm(x, weight.mT), torch.bmm(dy, weight)

    return run


def measure(shape: Shape) -> dict[str, tuple[float, float]]:
    """Return the milliseconds and the peak MiB of each way."""
    x, dy = (torch.randn(shape.tokens, shape.hidden).bfloat16() for _ in range(2))
    scores, index = (torch.randn(shape.tokens, shape.experts) + 0.2 * torch.randn(shape.experts)).topk(shape.k)
    inputs = [x.requires_grad_(), weights := scores.softmax(-1).bfloat16().requires_grad_()]

    def step(experts: nn.Module, factors: list[nn.Parameter]) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            y = experts(x, index, weights)
        torch.autograd.grad(y, inputs + factors, dy.to(y.dtype))

    steps, peaks = {"cublas": bare_products(shape)}, {}
    for way in ("peft", "hf_moe", *FORMATS):
        experts = adapted_experts(shape, way)
        steps[way] = partial(step, experts, [p for p in experts.parameters() if p.requires_grad])
    for way, run in steps.items():
        torch.cuda.reset_peak_memory_stats()
        run()
        peaks[way] = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20
    return {way: (time, peaks[way]) for way, time in race(steps, rounds=7, seconds=0.1).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"any of {', '.join(SHAPES)}")
    args = parser.parse_args()
    if unknown := set(args.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(unknown)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.set_default_device("cuda")
    for name in args.shapes:
        for way, (time, peak) in measure(SHAPES[name]).items():
            print(f"{name:17}{way:12}{time:8.3f} ms {peak:6.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
