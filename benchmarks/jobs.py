"""Time whole jobs as a user starts them, on one GPU: real chats of uneven length, and random weights of real size.

The job "recipe" is `hf-moe train` on the shipped recipe of the model's name, and "recipe-dpo" and "recipe-grpo" add
that `--task`. "sft", "dpo" and "grpo" are TRL's trainers with its default settings on plain PEFT, and with a "+" after
`prepare_moe(compile=True)`. An update has 8 chats of one to eight of GSM8K's problems, about 420 tokens each. GRPO's
takes 8 prompts with 8 completions of 128 tokens.

The speed counts real tokens, never padding, over all updates but the first two. The start is the time to the end of the
second update, so it holds loading and compiling. Each process begins with empty caches.

    python benchmarks/jobs.py gsm8k-train.jsonl qwen3-30b recipe sft sft+
"""

import argparse
import gc
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from lora_models import adapt, build
from tokenizers import ByteLevelBPETokenizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from hf_moe import cli, prepare_moe

CHATS_IN_AN_UPDATE, UNTIMED_UPDATES, COMPLETIONS, COMPLETION_LENGTH = 8, 2, 8, 128
GRPO_SETTINGS = {"num_generations": COMPLETIONS, "max_completion_length": COMPLETION_LENGTH}
GRPO_SETTINGS |= {"per_device_train_batch_size": CHATS_IN_AN_UPDATE, "gradient_accumulation_steps": COMPLETIONS}
JOBS = ["recipe", "recipe-dpo", "recipe-grpo", "sft", "sft+", "dpo", "dpo+", "grpo", "grpo+"]
FORMATS = {"qwen3-30b": "nf4", "gpt-oss-20b": "mxfp4"}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Chat = list[dict[str, str]]


class Finished(BaseException):
    """Ends a job that is set for far more updates than are timed."""


def train_tokenizer(problems: list[dict[str, str]]) -> PreTrainedTokenizerFast:
    bpe, texts = ByteLevelBPETokenizer(), (text for problem in problems for text in problem.values())
    bpe.train_from_iterator(texts, 8000, show_progress=False, special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"])
    named = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **named)


def draw_chats(problems: list[dict[str, str]], count: int) -> list[Chat]:
    rng, fields = random.Random(0), {"user": "question", "assistant": "answer"}
    samples = (rng.sample(problems, min(8, 1 + int(rng.expovariate(0.4)))) for _ in range(count))
    return [[{"role": role, "content": p[key]} for p in sample for role, key in fields.items()] for sample in samples]


def random_reward(completions: list[Chat], **_: object) -> list[float]:
    return [random.random() for _ in completions]


def task_of(job: str) -> str:
    return next((task for task in ("dpo", "grpo") if task in job), "sft")


def rows_of(task: str, chats: list[Chat]) -> list[dict[str, Chat]]:
    if task == "dpo":
        pairs = zip(chats, [*chats[1:], chats[0]], strict=True)
        return [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other[-1:]} for chat, other in pairs]
    return [{"prompt": chat[:1]} if task == "grpo" else {"messages": chat} for chat in chats]


def recipe_job(job: str, name: str, chats: list[Chat], tokenizer: Any, folder: Path) -> Callable[[], object]:
    """Write the base model and the data, and return the command that trains on them."""
    task, dense = task_of(job), name not in FORMATS
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SMOLLM2)) if dense else build(name, FORMATS[name])
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    rows = rows_of(task, chats)
    for split, part in {"train": rows, "test": rows[:2]}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    paths = {"model_name_or_path": "base", "dataset_name": "train.jsonl", "eval_dataset_name": "test.jsonl"}
    settings: dict[str, object] = {key: folder / path for key, path in (paths | {"output_dir": "out"}).items()}
    settings |= {"task": task, "max_steps": 2000}
    if task == "grpo":
        settings |= GRPO_SETTINGS | {"reward_funcs": "jobs.random_reward"}
    return lambda: cli.main(["train", name, *(f"--{key}={value}" for key, value in settings.items())])


def trl_job(job: str, name: str, rank: int, chats: list[Chat], tokenizer: Any, folder: Path) -> Callable[[], object]:
    """Build the model and TRL's trainer for it, and return that trainer's `train`."""
    task, model = task_of(job), adapt(build(name, None), rank)
    settings = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1000}
    options: dict[str, Any] = {"processing_class": tokenizer, "train_dataset": Dataset.from_list(rows_of(task, chats))}
    if task == "grpo":
        settings |= GRPO_SETTINGS
        options["reward_funcs"] = random_reward
    else:
        settings |= {"per_device_train_batch_size": CHATS_IN_AN_UPDATE, "max_length": 2048}
    model = prepare_moe(model, compile=True) if job.endswith("+") else model
    config, trainer = (getattr(trl, task.upper() + kind) for kind in ("Config", "Trainer"))
    return trainer(model=model, args=config(folder, **settings), **options).train


def time_updates(run: Callable[[], object], updates: int) -> list[float]:
    """Return the seconds from the start of `run` to the end of each of its first `updates`."""
    ends: list[float] = []

    def note_end(*_: object) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter() - start)
        if len(ends) == updates:
            raise Finished

    with register_optimizer_step_post_hook(note_end), suppress(Finished):
        start = time.perf_counter()
        run()
    return ends


def measure(job: str, args: argparse.Namespace, problems: list[dict[str, str]], tokenizer: Any) -> str:
    updates = UNTIMED_UPDATES + 3 if "grpo" in job else args.updates
    chats = draw_chats(problems, CHATS_IN_AN_UPDATE * updates)
    tokens = sum(len(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats)
    tokens = {"dpo": 2 * tokens, "grpo": len(chats) * COMPLETIONS * COMPLETION_LENGTH}.get(task_of(job), tokens)
    with tempfile.TemporaryDirectory() as folder:
        if job.startswith("recipe"):
            run = recipe_job(job, args.model, chats, tokenizer, Path(folder))
        else:
            run = trl_job(job, args.model, args.rank, chats, tokenizer, Path(folder))
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if args.cap:
            torch.cuda.set_per_process_memory_fraction(args.cap * 2**30 / torch.cuda.mem_get_info()[1])
        ends = time_updates(run, updates)
    seconds = [end - before for before, end in pairwise(ends[UNTIMED_UPDATES - 1 :])]
    return (
        f"{tokens / updates / statistics.mean(seconds):,.0f} tokens a second, start {ends[UNTIMED_UPDATES - 1]:.0f} s, "
        f"slowest update {max(seconds) / statistics.median(seconds):.1f} times the median, "
        f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="JSON Lines with a question and an answer")
    parser.add_argument(
        "model", choices=[*FORMATS, "smollm2"], help="smollm2 is dense, and only its recipe converts it"
    )
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--updates", type=int, default=24)
    parser.add_argument("--rank", type=int, default=4, help="of the adapters under TRL; a recipe has its own")
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that the process may use, as on a smaller card")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    problems = [json.loads(line) for line in args.gsm8k.read_text().splitlines()]
    tokenizer = train_tokenizer(problems)
    with tempfile.TemporaryDirectory() as caches:
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_MOE_CACHE"):
            os.environ[name] = f"{caches}/{name}"
        for job in args.jobs:
            print(f"{args.model} {job}: {measure(job, args, problems, tokenizer)}", flush=True)
            torch.compiler.reset()


if __name__ == "__main__":
    main()
