"""Write a converted model as a stock Transformers checkpoint, which needs no hf_moe.

  hf-moe export smol-moe smol-mixtral

Llama and Mistral become Mixtral, Qwen2 becomes Qwen2-MoE and Qwen3 becomes Qwen3-MoE. The result is loaded back and
its logits are checked. A setting that the stock architecture cannot express is refused by name.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a converted model: a folder or a Hub id")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="the folder to write")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="round the weights to this")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that OUTPUT_DIR holds")


def run(args: argparse.Namespace) -> None:
    import torch

    from hf_moe.checkpoints.loading import load_moe, load_tokenizer
    from hf_moe.folders import check_destination
    from hf_moe.surgery.export import export_model

    check_destination(args.output_dir, args.overwrite)
    model = load_moe(args.model, args.revision)
    if not hasattr(model, "moe_config"):
        raise ValueError(f"{args.model} is a stock {model.config.model_type} model already. Use it as it is.")
    tokenizer = load_tokenizer(args.model, args.revision)
    dtype = args.dtype and getattr(torch, args.dtype)
    error = export_model(model, args.output_dir, tokenizer=tokenizer, dtype=dtype, overwrite=args.overwrite)
    rounding = f", before rounding to {args.dtype}" if dtype else ""
    print(f"Wrote {args.output_dir}. Its logits differ from those of {args.model} by {error:.1e}{rounding}.")
