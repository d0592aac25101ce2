"""Time the calibration and the ranking that pruning needs, for an MoE of real size with random weights, on one GPU.

    python benchmarks/calibration.py qwen3-30b --format nf4 --tokens 500000 --cap 22
    python benchmarks/calibration.py qwen3-30b --format nf4 --tokens 100000 --cap 11 --offload

The batches have the size that `hf-moe prune` gives them, in rows of 1,024 random tokens. Nothing is warmed up first.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import torch
from lora_models import MODELS, build

from hf_moe import offload_experts, prepare_moe
from hf_moe.surgery.pruning.calibration import BATCH_TOKENS, OFFLOADED_BATCH_TOKENS, calibrate
from hf_moe.surgery.pruning.criteria import rank_experts

ROW_LENGTH = 1024


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def measure(model: Any, tokens: int, batch_tokens: int) -> Iterator[str]:
    rows = torch.randint(model.config.vocab_size, (-(-tokens // ROW_LENGTH), ROW_LENGTH))
    torch.cuda.reset_peak_memory_stats()
    start = now()
    records = calibrate(model, ({"input_ids": batch} for batch in rows.split(batch_tokens // ROW_LENGTH)))
    seconds = now() - start
    yield f"calibration on {rows.numel():,} tokens: {seconds:.1f} s, {rows.numel() / seconds:,.0f} tokens a second"
    start = now()
    rank_experts(records, groups=1)
    yield f"ranking: {now() - start:.1f} s"
    yield f"peak: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--format", choices=["nf4", "mxfp4", "fp8"], help="quantize the experts")
    parser.add_argument("--tokens", type=int, default=500_000)
    parser.add_argument("--cap", type=float, help="GiB of GPU memory that the process may use, as on a smaller card")
    parser.add_argument("--offload", action="store_true", help="stream the experts from the host")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if args.cap:
        torch.cuda.set_per_process_memory_fraction(args.cap * 2**30 / torch.cuda.mem_get_info()[1])
    model = prepare_moe(build(args.model, args.format, on_host=args.offload).requires_grad_(False))
    if args.offload:
        offload_experts(model).cuda()
    for line in measure(model, args.tokens, OFFLOADED_BATCH_TOKENS if args.offload else BATCH_TOKENS):
        print(line, flush=True)


if __name__ == "__main__":
    main()
