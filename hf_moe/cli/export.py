"""Write what was trained as a stock Transformers checkpoint, which needs no hf_moe.

  hf-moe export tuned merged                    # an adapter, merged into its base
  hf-moe export tuned small --quantize mxfp4    # the same, with the experts in 4 bits
  hf-moe export tuned served --adapter          # the adapter alone, for vLLM and SGLang
  hf-moe export smol-moe smol-mixtral           # a converted model, as the stock MoE of its family

An adapter's base is rewritten a piece at a time, so it may be far larger than memory. Whatever the adapter does not
change is copied as it is. The result's logits are compared with the trained model's, and nothing that fails is kept.
"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hf_moe.surgery.export.writing import Report

FORMATS = ("mxfp4", "nvfp4", "int4", "int4_g128", "fp8", "fp8_channel")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an adapter or a model: a folder or a Hub id")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="the folder to write")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    parser.add_argument("--base", help="where the adapter's base is now, if it has moved")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default the base's own")
    parser.add_argument("--quantize", choices=FORMATS, help="write the routed experts in this format")
    parser.add_argument("--adapter", action="store_true", help="write the adapter alone, for vLLM and SGLang")
    parser.add_argument("--server", choices=["vllm", "sglang"], help="with --adapter, for families where they differ")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that OUTPUT_DIR holds")


def run(args: argparse.Namespace) -> None:
    import torch

    from hf_moe.surgery.export.saved import export_saved
    from hf_moe.surgery.export.serving import export_for_serving
    from hf_moe.surgery.export.writing import Request

    if args.server and not args.adapter:
        raise ValueError(
            "--server chooses the form of an adapter that is written alone. Add --adapter, or leave it out."
        )
    dtype = args.dtype and getattr(torch, args.dtype)
    request = Request(args.model, args.output_dir, args.revision, args.base, dtype, args.quantize, args.overwrite)
    if args.adapter:
        served = export_for_serving(request, args.server)
        print(f"Wrote {args.output_dir}: the adapter alone, with rank {served.rank}.", *served.notes, sep="\n")
    else:
        print(*_lines(export_saved(request), args), sep="\n")


def _lines(report: "Report", args: argparse.Namespace) -> Iterator[str]:
    rounding = f", before rounding to {report.rounded_to}" if report.rounded_to else ""
    yield f"Wrote {args.output_dir}. Its logits differ from those of {args.model} by {report.difference:.1e}{rounding}."
    if report.rounded_to and report.rounded_difference is not None:
        yield f"After rounding they differ by {report.rounded_difference:.1e}, on random tokens."
    if report.share_kept is not None:
        yield f"It keeps {report.share_kept:.1%} of the adapter's change to the weights."
