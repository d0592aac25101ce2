"""Say which path the experts take on each device of this machine, and why, and try it.

Each line runs a small layer forward and backward, and compares it with plain PyTorch in float32. The first run on a
GPU compiles its kernels. The exit status is 1 if any line fails.
"""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hidden_size", type=int, default=576, help="the model's width (default: %(default)s)")
    parser.add_argument("--intermediate_size", type=int, default=1536, help="an expert's width (default: %(default)s)")
    parser.add_argument("--kernels", default="auto", help="auto, sm90, sm80 or torch, as for hf_moe.use_kernels")


def run(args: argparse.Namespace) -> None:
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
