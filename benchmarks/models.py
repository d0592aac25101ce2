"""Time training steps and generation of whole models with random weights, on one GPU.

A step is that of `Trainer(bf16=True)` on 8 x 1,024 tokens: float32 weights under autocast, clipping and fused AdamW.
Generation is greedy, for one sequence, in bfloat16. Each kind of MoE, with 8 experts at top-2, takes turns with
"dense", the model before conversion, and "floor", whose MLPs are twice as wide, so that as many parameters are active.
"hf_moe" is the converted model, "compiled" that after `prepare_moe(compile=True)`, "low-rank" has experts of rank 16,
and "mixtral" is Transformers' own.

    python benchmarks/models.py smol --kinds hf_moe compiled
"""

import argparse
import gc
import json
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from timing import generator, race, stepper
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from hf_moe import MoEConfig, convert_to_moe, prepare_moe

MOE = MoEConfig(num_experts=8, top_k=2)
NEW_TOKENS = 16
LLAMA_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")
MODELS = {  # the width of the MLP, and a Llama's other sizes
    "gpt2": (3072, None),
    "smol": (1536, (576, 30, 9, 3, 49152)),
    "llama1b-half": (8192, (2048, 8, 32, 8, 128256)),
}
KINDS = ["hf_moe", "compiled", "low-rank", "mixtral"]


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
    if kind in ("dense", "floor", "mixtral"):
        return model
    convert_to_moe(model, replace(MOE, expert_rank=16) if kind == "low-rank" else MOE)
    return prepare_moe(model, compile=kind == "compiled")


def training_step(model: PreTrainedModel) -> Callable[[], None]:
    balanced = {"output_router_logits": True} if model.config.model_type == "mixtral" else {}
    return stepper(model, torch.randint(model.config.vocab_size, (8, 1024), device="cuda"), **balanced)


def measure(name: str, kind: str) -> dict[str, dict[str, float]]:
    models, steps, figures = {}, {}, {}
    for each in (kind, "floor", "dense"):
        others = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        models[each] = build(name, each)
        steps[each] = training_step(models[each])
        steps[each](), steps[each]()  # the first makes the optimiser's state
        figures[each] = {"peak_gib": (torch.cuda.max_memory_allocated() - others) / 2**30}
    for each, milliseconds in race(steps, rounds=5, seconds=0).items():
        figures[each]["step_ms"] = milliseconds
    steps.clear()

    generators = {each: generator(models[each].eval().bfloat16(), NEW_TOKENS) for each in (kind, "dense")}
    for each, milliseconds in race(generators, rounds=5, seconds=0).items():
        figures[each]["token_ms"] = milliseconds / NEW_TOKENS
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
    for name, kind in product(args.models, args.kinds):
        if (name, kind) == ("gpt2", "mixtral"):  # Transformers has no such MoE
            continue
        figures[f"{name} {kind}"] = rows = measure(name, kind)
        gc.collect()
        for each, row in rows.items():
            print(f"{name:13}{each:9}", *(f"{key} {value:<7.4g}" for key, value in row.items()), flush=True)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
