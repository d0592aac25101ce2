"""The gap between a rollout's log-probabilities and those of its training pass, with routing replay and without.

    python benchmarks/replay.py [MODEL] [--rollouts 32] [--tokens 256]
    python benchmarks/replay.py --pretrain gsm8k-train.jsonl

The second form needs no download. It first trains a small model of Qwen3-MoE's kind on those problems, since random
weights would give every token nearly the same probability.
"""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from jobs import draw_chats, train_tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

from hf_moe import load_moe, prepare_moe, record_routing, replay_routing

TOPICS = ["tides", "prime numbers", "bread", "the printing press", "sleep", "glaciers", "inflation", "bees"]
SMALL = {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2}
SMALL |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 128, "norm_topk_prob": True}
ROWS, ROW_LENGTH = 16, 512


def pretrain(problems: list[dict[str, str]], updates: int, device: str) -> tuple[Any, Any]:
    """Return a small model that has learned from these `problems`, in bfloat16, and its tokenizer."""
    tokenizer = train_tokenizer(problems)
    chats = tokenizer.apply_chat_template(draw_chats(problems, len(problems) // 3), return_dict=False)
    text = torch.tensor([token for chat in chats for token in chat], device=device)
    config = Qwen3MoeConfig(**SMALL, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
    with torch.device(device):
        model = prepare_moe(AutoModelForCausalLM.from_config(config), load_balancing_coef=0.01)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, updates, cycle_momentum=False)
    for _ in range(updates):
        rows = text.unfold(0, ROW_LENGTH, 1)[torch.randint(len(text) - ROW_LENGTH, (ROWS,))]
        with torch.autocast(device, torch.bfloat16):
            loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"The loss after {updates} updates is {loss.item():.2f}.\n")
    return model.bfloat16(), tokenizer


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Map logits (rows, length, vocabulary) to the log-probabilities of `tokens`, a row at a time to save memory."""
    rows = zip(logits, tokens, strict=True)
    return torch.stack([row.float().log_softmax(-1).gather(1, ids[:, None])[:, 0] for row, ids in rows])


@torch.no_grad()
def compare(model: Any, prompts: Any, tokens: int) -> None:
    """Sample on the path that GRPO's rollouts take, and print how far a pass over the results is from that."""
    steps: list[Tensor] = []

    def keep(_ids: Tensor, logits: Tensor) -> Tensor:
        steps.append(logits.bfloat16())  # They came from bfloat16, so nothing is lost.
        return logits

    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
    with record_routing(model) as rollout:
        limits = {"max_new_tokens": tokens, "eos_token_id": None}
        sequences = model.generate(**prompts, **sampling, **limits, logits_processor=[keep])
    completions = sequences[:, -tokens:]
    generated = log_probabilities(torch.stack(steps[:tokens], dim=1), completions)

    mask = torch.cat([prompts.attention_mask, torch.ones_like(completions)], dim=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
    print("| Training pass | Choices that differ | Mean gap | 99th percentile | Largest |\n|---|---|---|---|---|")
    for name, replay in {"Free": nullcontext(), "Replayed": replay_routing(model, rollout.experts)}.items():
        with replay, record_routing(model) as training:
            logits = model(sequences, **inputs).logits[:, -tokens - 1 : -1]
        gap = (log_probabilities(logits, completions) - generated).abs()
        differs = (rollout.experts[..., None] != training.experts[..., None, :]).all(-1)
        share = differs[:, -tokens:-1].float().mean()
        print(f"| {name} | {share:.2%} | {gap.mean():.4f} | {gap.quantile(0.99):.4f} | {gap.max():.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--pretrain", type=Path, help="JSON Lines with a question and an answer")
    parser.add_argument("--updates", type=int, default=300, help="of pretraining")
    parser.add_argument("--rollouts", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.pretrain:
        problems = [json.loads(line) for line in args.pretrain.read_text().splitlines()]
        questions = [problem["question"] for problem in problems[: args.rollouts]]
        model, tokenizer = pretrain(problems[args.rollouts :], args.updates, device)
    else:
        questions = [f"Explain {TOPICS[row % len(TOPICS)]} in detail." for row in range(args.rollouts)]
        model, tokenizer = load_moe(args.model, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(args.model)
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    compare(prepare_moe(model.to(device).eval(), compile=True), prompts.to(device), args.tokens)


if __name__ == "__main__":
    main()
