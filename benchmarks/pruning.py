"""The KL divergence of a pruned MoE from the original, for each criterion, on several kinds of text.

  python benchmarks/pruning.py FOLDER_WITH_TEXTS [--domains maths wiki] [--keep 24 16]

For each domain, the model is calibrated once on the first 16 rows of 512 tokens of the training text. It is measured on
the first 4 such rows of the test text, with no healing. All is in float32, and a CPU is enough.
"""

import argparse
from pathlib import Path

import torch
from support.domains import read_domains
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_moe.surgery.pruning.calibration import calibrate
from hf_moe.surgery.pruning.cost import measure_costs
from hf_moe.surgery.pruning.counts import Limits
from hf_moe.surgery.pruning.criteria import CRITERIA, rank_experts
from hf_moe.surgery.pruning.shrinking import Shrinkage

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROW_LENGTH, CALIBRATION_ROWS, TEST_ROWS = 512, 16, 4


def first_rows(tokenizer: PreTrainedTokenizerBase, text: str, count: int) -> torch.Tensor:
    tokens = count * ROW_LENGTH
    return torch.tensor(tokenizer(text[: 16 * tokens]).input_ids[:tokens]).view(count, ROW_LENGTH)


def load(name: str | Path) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--domains", nargs="+", choices=["maths", "wiki", "plays", "code"], default=["maths", "wiki"])
    parser.add_argument("--criteria", nargs="+", choices=CRITERIA, default=CRITERIA)
    parser.add_argument("--keep", nargs="+", type=int, default=[24, 16])
    args = parser.parse_args()

    domains, tokenizer = read_domains(args.data), AutoTokenizer.from_pretrained(args.model)
    model = load(args.model)
    limits = Limits.of(model)
    shrinkages = [Shrinkage(model, limits.count(keep)) for keep in args.keep]
    for domain in args.domains:
        rows = first_rows(tokenizer, domains[domain].train, CALIBRATION_ROWS)
        records = calibrate(model, ({"input_ids": batch} for batch in rows.split(4)))
        rankings = [rank_experts(records, limits.groups, criterion) for criterion in args.criteria]
        trials = [(shrinkage, ranking.best(shrinkage.count)) for ranking in rankings for shrinkage in shrinkages]
        test = first_rows(tokenizer, domains[domain].test, TEST_ROWS)
        original, *costs = measure_costs(model, [{"input_ids": test, "labels": test}], trials)

        print(f"\nKL (and loss) on {domain}, where the original's loss is {original.loss:.3f}\n")
        print("| Criterion |", *(f"{keep} of {limits.num_experts} |" for keep in args.keep))
        print("|---" * (1 + len(args.keep)) + "|")
        cells = iter(f"{cost.kl:.3f} ({cost.loss:.3f}) |" for cost in costs)
        for criterion in args.criteria:
            print(f"| {criterion} |", *(next(cells) for _ in args.keep), flush=True)


if __name__ == "__main__":
    main()
