"""Write a smaller model that keeps only the experts which your data needs most.

  hf-moe prune openai/gpt-oss-20b chats.jsonl --dry_run                  # what each of several sizes would cost
  hf-moe prune openai/gpt-oss-20b chats.jsonl half --keep 0.5 --check wiki.txt

The data is read as `hf-moe train` reads it. The size, the held-out loss and the KL divergence from the original are
printed before anything is written. The result has the model's own architecture and format, and its kept experts' bytes.
"""

import argparse
import json
import os
import re
import shlex
import typing
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hf_moe.cli.options import add_flags, given
from hf_moe.cli.results import loading_options, open_tokenizer, require_language_model, spellings
from hf_moe.config import check_integer
from hf_moe.data.settings import DataSettings, longest_example
from hf_moe.train.recipes.values import typed_values
from hf_moe.validation import describe_fields

if TYPE_CHECKING:
    from hf_moe.data.packing import Row
    from hf_moe.data.prepare import Data, ProcessorLoader
    from hf_moe.surgery.pruning.cost import Cost

RECORD_NAME = "pruning.json"
_HELD_OUT = "held-out"
_DATA_TYPES = {key: kind for key, kind in typing.get_type_hints(DataSettings).items() if key != "dataset_name"}
# These say how rows are made, and name no column, so they hold for the data of --check too.
_SHARED_WITH_CHECKS = ("max_length", "row_length", "packing", "max_image_pixels", "dataset_fetch_images")


class _Size(NamedTuple):
    """A line of the table: the original model, or a pruned one."""

    experts: int
    parameters: int
    nbytes: int
    costs: dict[str, "Cost"]
    """By the name of the data."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an MoE: a folder or a Hub id")
    parser.add_argument("data", metavar="DATA", help="a file, a folder or a Hub id, as for `hf-moe train`")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", nargs="?", help="the folder to write")
    parser.add_argument("--keep", nargs="+", metavar="N", help="experts in each layer, or a fraction such as 0.5")
    parser.add_argument(*spellings("dry_run"), action="store_true", help="write nothing; --keep may give several sizes")
    parser.add_argument("--check", action="append", default=[], metavar="DATA", help="measure on this data too")
    parser.add_argument(
        "--criterion",
        help="how to rank experts: reconstruction (the default), layerwise, reap, frequency, contribution or energy",
    )
    for name, default, meaning in [
        ("max_tokens", 32_768, "calibrate on about this many tokens"),
        ("max_eval_tokens", 8192, "measure the cost on about this many, of each data set"),
    ]:
        parser.add_argument(*spellings(name), type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that OUTPUT_DIR holds")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    parser.add_argument("--tokenizer", metavar="MODEL", help="a folder or a Hub id, if the model was saved without one")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="to compute in; no file changes")
    parser.add_argument(
        *spellings("expert_quantization"),
        choices=["nf4", "mxfp4", "fp8"],
        help="to hold the experts in meanwhile, for less memory; no file changes",
    )
    add_flags(parser.add_argument_group("data"), _DATA_TYPES, describe_fields(DataSettings))
    parser.set_defaults(base=None)


def run(args: argparse.Namespace) -> None:
    from tqdm.auto import tqdm

    from hf_moe.prepare.offload import offloaded_parameters
    from hf_moe.reports.measure import count_parameters
    from hf_moe.storage.folders import model_folder
    from hf_moe.storage.loading import check_tokenizer
    from hf_moe.storage.processors import load_processor
    from hf_moe.storage.rewriting.stored_model import StoredModel
    from hf_moe.surgery.pruning.calibration import BATCH_TOKENS, OFFLOADED_BATCH_TOKENS, calibrate
    from hf_moe.surgery.pruning.cost import MEASURED_TOKENS, measure_costs
    from hf_moe.surgery.pruning.counts import Limits
    from hf_moe.surgery.pruning.criteria import DEFAULT_CRITERION, check_criterion, rank_experts
    from hf_moe.surgery.pruning.shrinking import Shrinkage
    from hf_moe.surgery.pruning.writing import PrunedCheckpoint

    # Whatever can be refused is refused before the weights are loaded.
    settings, empty = _check_arguments(args), _empty_model(args)
    check_criterion(criterion := args.criterion or DEFAULT_CRITERION)
    limits = Limits.of(empty)
    counts = [limits.count(keep) for keep in _keeps(args)] or limits.usual_counts()
    shrinkages = [Shrinkage(empty, count) for count in dict.fromkeys(counts)]
    check_tokenizer(tokenizer := open_tokenizer(args), empty.config.get_text_config())
    processor = partial(load_processor, empty.config, tokenizer, args.model, args.revision)
    data, rows = _calibration_data(settings, args.max_tokens, tokenizer, processor, empty)
    checks = {_HELD_OUT: data} | {name: _check_data(name, settings, tokenizer, processor, empty) for name in args.check}
    source = StoredModel.open(args.model, args.revision, empty)

    model = _load_model(args, empty)

    def batches(of: "Data", rows: "list[Row]", tokens: int, title: str) -> Iterable[dict[str, Any]]:
        from hf_moe.reports.scores import batches_by_length

        groups = list(batches_by_length(rows, tokens))
        return map(of.ready(model), tqdm(groups, desc=title, unit="batch", leave=False, disable=None))

    batch_tokens = OFFLOADED_BATCH_TOKENS if offloaded_parameters(model) else BATCH_TOKENS
    ranking = rank_experts(calibrate(model, batches(data, rows, batch_tokens, "Calibrating")), limits.groups, criterion)
    trials = [(shrinkage, ranking.best(shrinkage.count)) for shrinkage in shrinkages]
    plans = [PrunedCheckpoint(source, *trial) for trial in trials]
    sizes = [
        _Size(
            limits.num_experts,
            count_parameters(empty).total,
            sum(spec.nbytes for spec in source.checkpoint.specs.values()),
            {},
        )
    ]
    for shrinkage, plan in zip(shrinkages, plans, strict=True):
        sizes.append(_Size(shrinkage.count, count_parameters(shrinkage.small).total, plan.nbytes, {}))
    for name, each in checks.items():
        held_out = batches(
            each, _first_tokens(each.held_out, args.max_eval_tokens), MEASURED_TOKENS, f"Measuring {name}"
        )
        for size, cost in zip(sizes, measure_costs(model, held_out, trials), strict=True):
            size.costs[name] = cost
    print(f"Ranked by {criterion} on {_tokens(rows):,} tokens.\n", *_table(sizes), sep="\n", flush=True)
    if args.dry_run:
        return

    (plan,), ((_, kept),), (original, pruned) = plans, trials, sizes
    record = {"criterion": criterion, "calibration_tokens": _tokens(rows), "original_experts": original.experts}
    record |= {"original_loss": original.costs[_HELD_OUT].loss, **pruned.costs[_HELD_OUT]._asdict(), "kept": kept}
    with model_folder(args.output_dir, args.overwrite) as folder:
        (folder / RECORD_NAME).write_text(json.dumps(record) + "\n")
        plan.write(args.model, args.revision, folder)
    print(f"\nWrote {args.output_dir}, with {pruned.experts} of {original.experts} experts in each layer.")
    print(f"To heal it, distil the original into it:\n  {_healing_command(args, empty)}")


def _healing_command(args: argparse.Namespace, model: Any) -> str:
    """Return the command that trains the pruned model's routers and an adapter on the original's predictions."""
    from hf_moe.prepare.sites import find_moe

    names = {module: name for name, module in model.named_modules()}
    # A router goes by what follows its block's number, since a name such as "gate" may end other modules' too.
    routers = {re.split(r"\.\d+\.", names[site.router])[-1] for site in find_moe(model)}
    flags = {
        "model_name_or_path": args.output_dir,
        "teacher_model_name_or_path": args.model,
        "teacher_model_revision": args.revision,
        "dataset_name": args.data,
        **given(args, _DATA_TYPES),
        "dtype": args.dtype,
        "expert_quantization": args.expert_quantization,
        "teacher_expert_quantization": args.expert_quantization,
        "lora_modules_to_save": ",".join(sorted(routers)),
        "output_dir": f"{os.path.normpath(args.output_dir)}-healed",
    }
    words = (word for name, value in flags.items() if value is not None for word in (f"--{name}", value))
    return shlex.join(["hf-moe", "train", "heal", "--task", "distill", *words])


def _check_arguments(args: argparse.Namespace) -> DataSettings:
    """Raise for arguments that do not go together. Return those about the data."""
    from hf_moe.storage.folders import check_destination

    check_integer("max_tokens", args.max_tokens, 1)
    check_integer("max_eval_tokens", args.max_eval_tokens, 1)
    settings = DataSettings(args.data, **typed_values(given(args, _DATA_TYPES), _DATA_TYPES))
    if not args.dry_run:
        if len(_keeps(args)) != 1:
            raise ValueError("give one size, as in --keep 0.5. To compare several first, pass --dry_run.")
        if args.output_dir is None:
            raise ValueError("there is no OUTPUT_DIR. Name a folder after DATA, or pass --dry_run.")
        inputs = [args.model, args.tokenizer, args.data, settings.eval_dataset_name, *args.check]
        check_destination(args.output_dir, args.overwrite, inputs)
    return settings


def _keeps(args: argparse.Namespace) -> list[int | float]:
    """Return the values of --keep, which spaces or commas part."""
    words = " ".join(args.keep or ()).replace(",", " ").split()
    try:
        return [int(word) if word.isdecimal() else float(word) for word in words]
    except ValueError:
        raise ValueError(f"--keep takes numbers such as 16 or 0.5, not {' '.join(words)!r}.") from None


def _empty_model(args: argparse.Namespace) -> Any:
    from hf_moe.storage.adapters import is_adapter
    from hf_moe.storage.loading import empty_model, read_config, stored_format

    if is_adapter(args.model, args.revision):
        raise ValueError(f"{args.model} is an adapter. Merge it with `hf-moe export`, and prune the result.")
    if hasattr(config := read_config(args.model, args.revision), "trained_only"):
        raise ValueError(f"{args.model} holds only its trained weights. Load it, and save it without trained_only.")
    if args.expert_quantization and stored_format(config):
        raise ValueError(f"{args.model} is quantized already, and stays so. Leave out --expert_quantization.")
    return require_language_model(empty_model(config), args.model)


def _load_model(args: argparse.Namespace, empty: Any) -> Any:
    """Load the model on any GPUs. Experts for which those have no room are offloaded."""
    import torch

    from hf_moe.prepare.memory import free_bytes
    from hf_moe.prepare.quantization import ExpertQuantizationConfig
    from hf_moe.storage.loading import stored_format
    from hf_moe.storage.opening import load_moe
    from hf_moe.surgery.pruning.placement import placement_options
    from hf_moe.surgery.pruning.shrinking import check_shrinkable

    options = loading_options(args)
    if args.expert_quantization:
        options["quantization_config"] = ExpertQuantizationConfig(args.expert_quantization)
    if gpu_bytes := [free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]:
        expert_format = args.expert_quantization or stored_format(empty.config)
        options |= placement_options(empty.config, options.get("dtype"), expert_format, gpu_bytes)
    if options.get("offload_experts"):
        print("The model does not fit the GPU, so its experts stream from the host.", flush=True)
    return check_shrinkable(load_moe(args.model, revision=args.revision, **options))


def _calibration_data(
    settings: DataSettings, max_tokens: int, tokenizer: Any, processor: "ProcessorLoader", empty: Any
) -> "tuple[Data, list[Row]]":
    """Return the data, and the rows to calibrate on, which are drawn from all of it."""
    from hf_moe.data.prepare import evaluation_data, open_sources, prepare
    from hf_moe.prepare.sites import find_moe
    from hf_moe.surgery.pruning.calibration import check_enough

    longest, sources = longest_example(settings, empty.config), open_sources(settings)
    try:
        data = prepare(*sources, tokenizer, settings, longest, load_processor=processor)
    except ValueError:  # If the data is too short even to hold a row out, say how much pruning needs.
        check_enough(_tokens(evaluation_data(settings, tokenizer, longest, processor).held_out), find_moe(empty))
        raise
    shuffled = data.train if settings.dataset_streaming else data.train.shuffle(seed=0, keep_in_memory=True)
    rows = _first_tokens(shuffled, max_tokens)
    check_enough(_tokens(rows), find_moe(empty))
    return data, rows


def _check_data(name: str, settings: DataSettings, tokenizer: Any, processor: "ProcessorLoader", empty: Any) -> "Data":
    from hf_moe.data.prepare import evaluation_data

    own = DataSettings(name, **{key: getattr(settings, key) for key in _SHARED_WITH_CHECKS})
    return evaluation_data(own, tokenizer, longest_example(own, empty.config), processor)


def _first_tokens(rows: "Iterable[Row]", tokens: int) -> "list[Row]":
    """Return the fewest first `rows` that hold so many `tokens`, or else all of them."""
    taken = []
    for row in rows:
        taken.append(row)
        if (tokens := tokens - len(row["input_ids"])) <= 0:
            break
    return taken


def _tokens(rows: "Iterable[Row]") -> int:
    return sum(len(row["input_ids"]) for row in rows)


def _table(sizes: Sequence[_Size]) -> Iterator[str]:
    from hf_moe.reports.answers import printable
    from hf_moe.reports.figures import short_count

    columns = {
        "Experts": [str(size.experts) for size in sizes],
        "Parameters": [short_count(size.parameters) for size in sizes],
        "Size": [f"{short_count(size.nbytes).replace('B', 'G')}B" for size in sizes],
    }
    for name in sizes[0].costs:
        columns[f"Loss, {printable(name)}"] = [f"{size.costs[name].loss:.4f}" for size in sizes]
        columns[f"KL, {printable(name)}"] = [f"{size.costs[name].kl:.4f}" for size in sizes]
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]
    for line in [tuple(columns), *zip(*columns.values(), strict=True)]:
        yield "   ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True))
