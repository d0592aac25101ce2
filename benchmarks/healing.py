"""How much of a pruned MoE's KL divergence the `heal` recipe removes, beside plain SFT on the same tokens.

  python benchmarks/healing.py FOLDER_WITH_TEXTS OUTPUT_FOLDER [--tokens 40960] [--tasks distill sft]

The model is pruned and measured on the rows of pruning.py. Both runs train the same adapter and routers, at the same
rates, on the first tokens of the training text. All is in float32, and a CPU with 16 GiB is enough. A pruned model that
an earlier call left in OUTPUT_FOLDER is used again.
"""

import argparse
import gc
from pathlib import Path
from typing import Any

import torch
import yaml
from pruning import CALIBRATION_ROWS, GRANITE, ROW_LENGTH, TEST_ROWS, first_rows, load
from support.domains import read_domains
from torch.nn import functional
from transformers import AutoTokenizer

from hf_moe import prune_experts
from hf_moe.train.recipes.presets import find
from hf_moe.train.recipes.recipe import read_recipe
from hf_moe.train.run import run_recipe

DISTILLATION_KEYS = ("task", "teacher_model_name_or_path", "beta")


@torch.no_grad()
def predict(model: Any, rows: torch.Tensor) -> torch.Tensor:
    """Return the log-probabilities that `model` gives at each position of `rows` but the last."""
    logits = model.eval()(input_ids=rows.to(model.device), use_cache=False).logits
    return logits[:, :-1].flatten(0, 1).log_softmax(-1).cpu()


def recipe_for(task: str, output: Path) -> str:
    """Return the shipped recipe, or for SFT a copy of it without the teacher."""
    if task == "distill":
        return "heal"
    settings = yaml.safe_load(find("heal", "recipes").read_text())
    path = output / "sft.yaml"
    path.write_text(yaml.safe_dump({key: value for key, value in settings.items() if key not in DISTILLATION_KEYS}))
    return str(path)


def train(task: str, output: Path, tokens: int) -> Any:
    """Train the pruned model in `output` on the texts there, and return it."""
    flags = {
        "model_name_or_path": output / "pruned",
        "dataset_name": output / "train.txt",
        "eval_dataset_name": output / "validation.txt",
        "output_dir": output / task,
        "dtype": "float32",
        "row_length": ROW_LENGTH,
        "max_steps": tokens // ROW_LENGTH,
        "max_eval_samples": 1,
        "eval_strategy": "steps",
        "eval_steps": 0.25,
        "save_strategy": "no",
        "overwrite": "true",
    }
    return run_recipe(read_recipe(recipe_for(task, output), {key: str(value) for key, value in flags.items()})).model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=40_960)
    parser.add_argument("--tasks", nargs="+", choices=["distill", "sft"], default=["distill", "sft"])
    args = parser.parse_args()

    texts, tokenizer = read_domains(args.data)["maths"], AutoTokenizer.from_pretrained(GRANITE)
    test, model = first_rows(tokenizer, texts.test, TEST_ROWS), load(GRANITE)
    original = predict(model, test)
    if not (pruned := args.output / "pruned").exists():
        calibration = first_rows(tokenizer, texts.train, CALIBRATION_ROWS)
        prune_experts(model, ({"input_ids": batch} for batch in calibration.split(4)), 16).save_pretrained(pruned)
        tokenizer.save_pretrained(pruned)
    del model
    for name, text in {"train.txt": texts.train, "validation.txt": texts.validation}.items():
        first_tokens = tokenizer(text[: 16 * args.tokens]).input_ids[: args.tokens - 1]  # An end token follows.
        (args.output / name).write_text(tokenizer.decode(first_tokens), encoding="utf-8")

    def line(name: str, model: Any) -> str:
        predicted = predict(model, test)
        kl = functional.kl_div(predicted, original, log_target=True, reduction="batchmean")
        return f"| {name} | {kl:.3f} | {functional.nll_loss(predicted, test[:, 1:].flatten()):.3f} |"

    lines = ["| Model | KL | Loss |", "|---|---|---|", line("pruned", load(pruned))]
    print(*lines, sep="\n", flush=True)
    for task in args.tasks:
        gc.collect()
        lines.append(line(f"after {task}", train(task, args.output, args.tokens)))
        print("", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
