"""Write a dense model's checkpoint as a mixture of experts, one layer at a time.

  hf-moe convert HuggingFaceTB/SmolLM2-135M --num_experts 32 --dry-run
  hf-moe convert HuggingFaceTB/SmolLM2-135M smol-moe --num_experts 32

The result may be far larger than memory. --dry-run reads config.json alone, and prints the sizes.
"""

import argparse
from typing import TYPE_CHECKING

from hf_moe.cli.options import add_moe_arguments, moe_config

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a dense model: a folder or a Hub id")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", nargs="?", help="the folder to write")
    parser.add_argument("--dry-run", "--dry_run", action="store_true", help="print the sizes, and write nothing")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default the model's own")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that OUTPUT_DIR holds")
    add_moe_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from hf_moe.surgery.streaming import plan_conversion, write_conversion

    if args.output_dir is None and not args.dry_run:
        raise ValueError("OUTPUT_DIR is missing. Name the folder to write after the model, or pass --dry-run.")
    plan = plan_conversion(args.model, moe_config(args), dtype=args.dtype, revision=args.revision)
    print(_summary(plan))
    if not args.dry_run:
        write_conversion(plan, args.output_dir, revision=args.revision, overwrite=args.overwrite)
        print(f"Wrote {args.output_dir}.")


def _summary(plan: "PreTrainedModel") -> str:
    from hf_moe.reports.measure import sizes_of
    from hf_moe.surgery.streaming import checkpoint_bytes

    sizes, trained = sizes_of(plan), plan.num_parameters(only_trainable=True)
    training = 4 * sizes.total + 12 * trained  # A float32 weight; its gradient and AdamW's two moments.
    rows = {
        "Experts": f"{sizes.num_experts} in each of {len(sizes.layers)} layers, {sizes.top_k} for each token",
        "Total parameters": f"{sizes.total:,}",
        "Active parameters": f"{sizes.active:,}",
        "Trained parameters": f"{trained:,}",
        "Checkpoint": f"{_on_disk(checkpoint_bytes(plan))} in {str(plan.config.dtype).removeprefix('torch.')}",
        "Memory to train": f"{_memory(training)} (float32 weights, gradients and AdamW), plus activations",
    }
    return "\n".join(f"{name:<20}{value}" for name, value in rows.items())


def _memory(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def _on_disk(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"
