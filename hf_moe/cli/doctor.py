"""Say which path the experts take on this machine, or what a model or a recipe needs.

  hf-moe doctor
  hf-moe doctor Qwen/Qwen3-30B-A3B
  hf-moe doctor qwen3-30b --gpu_memory 11 --dataset_name my_chats.jsonl

Alone, it runs a small layer forward and backward on each device, and compares it with plain PyTorch in float32. The
first run on a GPU compiles its kernels. The exit status is 1 if any line fails.

With a model or a recipe, and any flags of `hf-moe train`, it reads the model's config and no weight. It shows the
plan of that run for this machine's GPU, or for --gpu_memory: the experts' path, which of them stream from the host, the
passes and the memory. Data in a local file or folder is measured, and without any, each row is taken to be full. For
a model alone it compares the ways to train it.
"""

import argparse
import math
import sys
from pathlib import Path

from hf_moe.cli import train
from hf_moe.cli.options import add_flags
from hf_moe.train.recipes.presets import shipped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a Hub id, a folder, or a recipe's file or name")
    parser.add_argument("--gpu_memory", type=float, metavar="GIB", help="plan for a GPU with so many GiB free")
    parser.add_argument("--hidden_size", type=int, default=576, help="the model's width (default: %(default)s)")
    parser.add_argument("--intermediate_size", type=int, default=1536, help="an expert's width (default: %(default)s)")
    parser.add_argument("--kernels", default="auto", help="auto, sm90, sm80 or torch, as for hf_moe.use_kernels")


def add_more_arguments(parser: argparse.ArgumentParser, keys: set[str]) -> None:
    add_flags(parser, train.flag_types(keys), meanings={})


def run(args: argparse.Namespace) -> None:
    flags = train.recipe_flags(args, "model", "gpu_memory", "hidden_size", "intermediate_size", "kernels")
    if args.model is None and not flags and args.gpu_memory is None:
        return _try_devices(args)
    if args.gpu_memory is not None and not 0 < args.gpu_memory < math.inf:
        raise ValueError(f"--gpu_memory {args.gpu_memory:g} must be a number of GiB above 0, such as 24.")

    from hf_moe.kernels import use_kernels
    from hf_moe.train.preview.forecast import NO_DATA, forecast
    from hf_moe.train.recipes.recipe import read_recipe

    path = Path(args.model or "").expanduser()
    is_recipe = not path.is_dir() and (path.is_file() or path.suffix == ".yaml" or args.model in shipped("recipes"))
    if args.model and not is_recipe:
        flags["model_name_or_path"] = args.model
    recipe = read_recipe(args.model if is_recipe else None, flags, dataset_name=NO_DATA, output_dir="unwritten")
    with use_kernels(args.kernels):
        print(forecast(recipe, compare=not is_recipe and not recipe.adapter.use_peft, gpu_gib=args.gpu_memory))


def _try_devices(args: argparse.Namespace) -> None:
    import torch
    import transformers

    from hf_moe.config import check_integer
    from hf_moe.kernels import diagnosis

    check_integer("hidden_size", args.hidden_size, 1)
    check_integer("intermediate_size", args.intermediate_size, 1)
    print(f"torch {torch.__version__}, Transformers {transformers.__version__}")
    healthy = True
    for device in diagnosis.devices():
        print(f"\n{diagnosis.describe(device, args.kernels)}")
        for trial in diagnosis.try_paths(device, args.kernels, args.hidden_size, args.intermediate_size):
            print(f"  {trial.case:22}{'ok' if trial.passed else 'FAILED':7}error {trial.error:.1e}  {trial.path}")
            healthy &= trial.passed
    if not healthy:
        sys.exit('hf-moe doctor: wrong results. Please report this, and use hf_moe.use_kernels("torch") meanwhile.')
