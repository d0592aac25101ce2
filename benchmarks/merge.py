"""Held-out loss of a merge of per-domain fine-tunes, against the base, each fine-tune and their weight average.

python benchmarks/merge.py DATA_DIR WORK_DIR
"""

import argparse
import copy
from pathlib import Path

import torch
from support.domains import read_domains
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from hf_moe import MoEConfig, merge_to_moe

BATCH, LENGTH = 4, 128


def fine_tune(base: PreTrainedModel, batches: Tensor, learning_rate: float) -> PreTrainedModel:
    torch.manual_seed(0)
    model = copy.deepcopy(base).train()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for ids in batches:
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        decay.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def weight_average(models: list[PreTrainedModel]) -> PreTrainedModel:
    average = copy.deepcopy(models[0])
    for name, weight in average.named_parameters():
        weight.copy_(torch.stack([model.get_parameter(name) for model in models]).mean(0))
    return average


@torch.no_grad()
def report(name: str, model: PreTrainedModel, held_out: list[Tensor]) -> None:
    losses = [sum(model(ids, labels=ids).loss.item() for ids in batches) / len(batches) for batches in held_out]
    print(f"| {name} |", *(f"{loss:.3f} |" for loss in [*losses, sum(losses) / len(losses)]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path, help="see support/domains.py")
    parser.add_argument("work_dir", type=Path, help="keeps the fine-tunes, which a second run reuses")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=32, help=f"for each fine-tune, of {BATCH} x {LENGTH} tokens")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--batches", type=int, default=8, help="for each domain, to fit the routers and to test")
    args = parser.parse_args()
    base, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)

    def batches(text: str, count: int) -> Tensor:
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
        rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        return rows[order[: count * BATCH]].view(count, BATCH, LENGTH)

    domains, tuned = read_domains(args.data_dir), {}
    for name, parts in domains.items():
        folder = args.work_dir / f"{Path(args.model).name}-{name}-{args.steps}-{args.learning_rate}"
        if not folder.exists():
            fine_tune(base, batches(parts.train, args.steps), args.learning_rate).save_pretrained(folder)
        tuned[name] = AutoModelForCausalLM.from_pretrained(folder)
    models = list(tuned.values())
    samples = [batches(parts.train, args.batches) for parts in domains.values()]
    held_out = [batches(parts.test, args.batches) for parts in domains.values()]

    print("| Model |", *(f"{name} |" for name in [*domains, "mean"]))
    report("Merge", merge_to_moe(models, samples), held_out)
    report("Weight average", weight_average(models), held_out)
    report("Merge, `top_k=1`", merge_to_moe(models, samples, MoEConfig(num_experts=len(models), top_k=1)), held_out)
    report("Merge, with `base`", merge_to_moe(models, samples, base=base), held_out)
    report("Base", base, held_out)
    for name, model in tuned.items():
        report(f"Fine-tuned on {name}", model, held_out)


if __name__ == "__main__":
    main()
