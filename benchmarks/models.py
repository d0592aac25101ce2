"""Time training steps and generation of whole models with random weights, on one GPU.

A step is that of `Trainer(bf16=True)` on 8 x 1,024 tokens: float32 weights under autocast, clipping and fused AdamW.
Generation is greedy, for one sequence, in bfloat16. "hf_moe" is the dense model converted to 8 experts at top-2,
"floor" a dense model with MLPs twice as wide, so as many active parameters, and "mixtral" Transformers' own MoE
of our size.

    python benchmarks/models.py smol --json models.json
"""

import argparse
import gc
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import race
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from hf_moe import MoEConfig, convert_to_moe

MOE = MoEConfig(num_experts=8, top_k=2)
NEW_TOKENS = 16
LLAMA_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")
MODELS = {  # the width of the MLP, and a Llama's other sizes
    "gpt2": (3072, None),
    "smol": (1536, (576, 30, 9, 3, 49152)),
    "llama1b-half": (8192, (2048, 8, 32, 8, 128256)),
}
KINDS = ["dense", "floor", "hf_moe", "mixtral"]


def build(name: str, kind: str) -> PreTrainedModel:
    inner, llama = MODELS[name]
    inner *= MOE.top_k if kind == "floor" else 1
    if llama is None:
        config = AutoConfig.for_model("gpt2", n_inner=inner)
    else:
        sizes = dict(zip(LLAMA_FIELDS, llama, strict=True), intermediate_size=inner, tie_word_embeddings=True)
        routing = {"num_local_experts": MOE.num_experts, "num_experts_per_tok": MOE.top_k}
        config = (
            AutoConfig.for_model("mixtral", **sizes, **routing)
            if kind == "mixtral"
            else AutoConfig.for_model("llama", **sizes)
        )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config)
    return convert_to_moe(model, MOE) if kind == "hf_moe" else model


def training_step(model: PreTrainedModel) -> Callable[[], None]:
    tokens = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)
    balanced = {"output_router_logits": True} if model.config.model_type == "mixtral" else {}

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False, **balanced).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(name: str, kinds: list[str]) -> dict[str, dict[str, float]]:
    models, steps, figures = {}, {}, {}
    for kind in kinds:
        others = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        models[kind] = build(name, kind)
        steps[kind] = training_step(models[kind])
        steps[kind](), steps[kind]()  # the first makes the optimiser's state
        figures[kind] = {"peak_gb": (torch.cuda.max_memory_allocated() - others) / 2**30}
        if kind == "mixtral":  # too large to wait beside the others, and too slow for the host's jitter to matter
            figures[kind]["step_ms"] = race({kind: steps.pop(kind)}, rounds=2, seconds=0)[kind]
            models[kind].bfloat16()
            gc.collect()
    for kind, milliseconds in race(steps, rounds=7, seconds=0).items():
        figures[kind]["step_ms"] = milliseconds
    steps.clear()

    prompt = torch.ones(1, 16, dtype=torch.int64, device="cuda")
    limits = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    generators = {
        kind: partial(m.eval().bfloat16().generate, prompt, **limits) for kind, m in models.items() if kind != "floor"
    }
    for kind, milliseconds in race(generators, rounds=7, seconds=0).items():
        figures[kind]["token_ms"] = milliseconds / NEW_TOKENS
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--json", type=Path, help="write the figures here")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(unknown)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    figures = {}
    for name in args.models:
        kinds = [kind for kind in reversed(KINDS) if kind in args.kinds and (name, kind) != ("gpt2", "mixtral")]
        figures[name] = measure(name, kinds)
        gc.collect()
        for kind, row in figures[name].items():
            print(f"{name:13}{kind:8}", *(f"{key} {value:<7.4g}" for key, value in row.items()), flush=True)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
