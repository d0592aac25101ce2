"""What post-training teaches two real models, in runs that are small enough for a CPU.

  python benchmarks/post_training.py dpo FOLDER     SFT on Granite, then DPO from that adapter
  python benchmarks/post_training.py grpo FOLDER    GRPO on a converted SmolLM2-135M

This script makes the data, and writes it into FOLDER: sums for DPO, and arithmetic progressions for GRPO. No held-out
prompt is trained on.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoTokenizer

from hf_moe import load_moe

ONES = ["", "-one", "-two", "-three", "-four", "-five", "-six", "-seven", "-eight", "-nine"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
ON_A_CPU = "--dtype float32 --gradient_checkpointing false --save_strategy no --per_device_eval_batch_size 50"
REWARD = r"""
import re

def correct(completions, answer, **_):
    firsts = (re.search(r"\d+", completion) for completion in completions)
    return [float(first is not None and int(first[0]) == wanted) for first, wanted in zip(firsts, answer)]
"""


def shuffled(rows: Iterable[dict]) -> list[dict]:
    rows = list(rows)
    random.Random(0).shuffle(rows)
    return rows


def pair(a: int, b: int) -> dict[str, str]:
    """Return a sum, whose answer in words is preferred to the same answer in digits."""
    tens, ones = divmod(a + b, 10)
    return {"prompt": f"{a}+{b} is", "chosen": f" {TENS[tens - 2]}{ONES[ones]}", "rejected": f" {a + b}"}


def progression(first: int, step: int) -> dict[str, str | int]:
    """Return three terms of an arithmetic progression, and the one that follows them."""
    return {"prompt": f"{first}, {first + step}, {first + 2 * step},", "answer": first + 3 * step}


def write_rows(name: str, rows: Iterable[dict]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def hf_moe(command: str) -> None:
    print(f"\n$ hf-moe {command}", flush=True)
    subprocess.run([sys.executable, "-m", "hf_moe", *shlex.split(command)], check=True)


@torch.no_grad()
def share_preferred(adapter: str, pairs: list[dict[str, str]]) -> float:
    """Return the share of `pairs` whose chosen answer is the likelier one. No reference model has a part in this."""
    model, tokenizer = load_moe(adapter).eval(), AutoTokenizer.from_pretrained(adapter, padding_side="right")

    def log_likelihoods(answer: str) -> torch.Tensor:
        """Both answers follow the same prompt, whose own likelihood therefore cancels."""
        texts = [pair["prompt"] + pair[answer] + tokenizer.eos_token for pair in pairs]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        each = model(**batch).logits[:, :-1].log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])
        return (each.squeeze(-1) * batch.attention_mask[:, 1:]).sum(-1)

    return (log_likelihoods("chosen") > log_likelihoods("rejected")).float().mean().item()


def dpo() -> None:
    pairs = shuffled(pair(a, b) for a in range(11, 50) for b in range(11, a + 1))  # none is another's mirror image
    held_out, for_dpo, for_sft = pairs[:100], pairs[100:196], pairs[196:300]
    answers = [row["rejected" if n % 2 else "chosen"] for n, row in enumerate(for_sft)]
    rows = [{"prompt": row["prompt"], "completion": answer} for row, answer in zip(for_sft, answers, strict=True)]
    write_rows("answers.jsonl", rows[8:])
    write_rows("held_out_answers.jsonl", rows[:8])
    write_rows("pairs.jsonl", for_dpo)
    write_rows("held_out_pairs.jsonl", held_out)
    common = f"--per_device_train_batch_size 8 --logging_steps 2 {ON_A_CPU}"
    hf_moe(
        "train granite --dataset_name answers.jsonl --eval_dataset_name held_out_answers.jsonl "
        f"--output_dir sft {common}"
    )
    hf_moe(
        "train granite-dpo --model_name_or_path sft --dataset_name pairs.jsonl "
        f"--eval_dataset_name held_out_pairs.jsonl --learning_rate 5e-5 --output_dir dpo {common}"
    )
    for adapter in ("sft", "dpo"):
        print(
            f"After {adapter}, the chosen answer is the likelier in {share_preferred(adapter, held_out):.0%}.",
            flush=True,
        )


def grpo() -> None:
    rows = shuffled(progression(first, step) for first in range(10, 70) for step in range(1, 6))
    write_rows("held_out_prompts.jsonl", rows[:100])
    write_rows("prompts.jsonl", rows[100:])
    Path("my_rewards.py").write_text(REWARD)
    hf_moe(
        "train --task grpo --model_name_or_path HuggingFaceTB/SmolLM2-135M --num_experts 4 --granularity 2 "
        "--dataset_name prompts.jsonl --eval_dataset_name held_out_prompts.jsonl --reward_funcs my_rewards.correct "
        "--max_completion_length 4 --num_generations_eval 2 --per_device_train_batch_size 32 --learning_rate 2e-5 "
        f"--max_steps 20 --logging_steps 2 {ON_A_CPU} --output_dir grpo"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["dpo", "grpo"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(args.folder)
    {"dpo": dpo, "grpo": grpo}[args.task]()


if __name__ == "__main__":
    main()
