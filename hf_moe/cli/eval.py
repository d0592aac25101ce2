"""Measure the loss of a model or an adapter on your data, beside that of its base. Nothing is merged.

  hf-moe eval tuned held_out.jsonl --json figures.json
  hf-moe eval tuned --tasks arc_easy,gsm8k --limit 200

The data is read as `hf-moe train` reads it, and the loss is the mean over the tokens that a run would learn. --tasks
runs lm-evaluation-harness, if that is installed.
"""

import argparse
import gc
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_moe.cli.results import (
    add_model_arguments,
    loading_options,
    open_model,
    open_tokenizer,
    require_language_model,
    spellings,
)
from hf_moe.validation import Count, check

_DATA_FLAGS = {
    "dataset_config": (str, "which part of a Hub data set"),
    "dataset_text_field": (str, "the column of text or of chat messages"),
    "dataset_prompt_field": (str, "the column of prompts"),
    "dataset_completion_field": (str, "the column of completions"),
    "dataset_image_field": (str, "the column of pictures; by default images or image"),
    "dataset_encoding": (str, "the encoding of files that are not Unicode"),
    "max_length": (int, "cut each chat or completion after this many tokens; by default none is cut"),
    "row_length": (int, "the tokens in a row of plain text; by default max_length, else 1024"),
    "max_image_pixels": (int, "scale a picture down to this many pixels; by default as in training"),
}
_TASK_FLAGS = {
    "include_path": (str, "a folder with tasks of your own"),
    "num_fewshot": (int, "the number of examples before each question; by default the task's own"),
    "batch_size": (int, "requests that the model gets at once (default: 8)"),
}


@dataclass(frozen=True)
class Scores:
    """One model's loss on the data, and its metrics by task. Each is None if it was not measured."""

    loss: float | None = None
    tasks: dict[str, dict[str, float]] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "where an adapter's base is now; for a complete model, the one to compare it with")
    parser.add_argument("data", metavar="DATA", nargs="?", help="a file, a folder or a Hub id, as for `hf-moe train`")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE even if it holds something else")
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N rows of the data and of each task")
    parser.add_argument(*spellings("no_base"), action="store_true", help="do not measure the base")
    data, tasks = parser.add_argument_group("data"), parser.add_argument_group("lm-evaluation-harness")
    data.add_argument("--split", help="by default validation, else test, else train")
    data.add_argument(*spellings("dataset_fetch_images"), action="store_true", help="download pictures at URLs")
    tasks.add_argument("--tasks", nargs="+", metavar="TASK", help="names of tasks, parted by spaces or commas")
    tasks.add_argument(*spellings("apply_chat_template"), action="store_true", help="ask each question as a chat")
    for group, flags in ((data, _DATA_FLAGS), (tasks, _TASK_FLAGS)):
        for name, (type_, meaning) in flags.items():
            group.add_argument(*spellings(name), type=type_, metavar="VALUE", help=meaning)


def run(args: argparse.Namespace) -> None:
    from hf_moe.reports.scores import mean_loss
    from hf_moe.storage.adapters import is_adapter

    _check_arguments(args)
    harness = _harness(args) if args.tasks else None
    tokenizer = open_tokenizer(args)
    adapter = is_adapter(args.model, args.revision)
    if not adapter and args.base:
        _check_same_vocabulary(args.base, None, tokenizer)
    model = require_language_model(open_model(args, tokenizer, args.base if adapter else None), args.model)
    data = _read_data(args, tokenizer, model.config) if args.data else None
    rows = list(data.held_out) if data else []

    def score(model: Any) -> Scores:
        return Scores(data and mean_loss(model, rows, data.ready(model)), harness and harness.score(model, tokenizer))

    scores, base_name, base_scores = score(model), None, Scores()
    try:
        if args.no_base:
            pass
        elif adapter and _leaves_base_alone(model.active_peft_config):
            with model.disable_adapter():
                base_name, base_scores = model.name_or_path, score(model)
        else:
            del model
            gc.collect()  # Two models may not fit.
            base_name, base_scores = _score_base(args, adapter, tokenizer, score)
    except (LookupError, OSError, ValueError) as error:  # The model's own figures are worth keeping.
        reason = " ".join(str(error).split()).rstrip(".")
        print(f"The base was not measured: {reason}. Name it with --base, or pass --no_base.", file=sys.stderr)

    figures: dict[str, Any] = {
        "model": args.model,
        "base": base_name,
        "loss": scores.loss,
        "base_loss": base_scores.loss,
    }
    if data:
        from hf_moe.data.packing import count_learned

        figures |= {"data": args.data, "rows": len(rows), "tokens": sum(map(count_learned, rows))}
    if harness:
        figures |= {"tasks": scores.tasks, "base_tasks": base_scores.tasks}
    print(_table(figures))
    if args.json:
        _write_json(args.json.expanduser(), figures)


def _check_arguments(args: argparse.Namespace) -> None:
    """Refuse, before any model is loaded, what would otherwise fail at the end or be passed over."""
    if not args.data and not args.tasks:
        raise ValueError("there is nothing to measure. Name a file after the model, or pass --tasks.")
    needed = {
        "DATA": (args.data, [*_DATA_FLAGS, "split", "dataset_fetch_images"]),
        "--tasks": (args.tasks, [*_TASK_FLAGS, "apply_chat_template"]),
    }
    for what, (given, flags) in needed.items():
        for flag in flags:
            if not given and getattr(args, flag) is not None and getattr(args, flag) is not False:
                raise ValueError(f"--{flag} has no effect without {what}. Give that too, or leave the flag out.")
    for flag in ("limit", "batch_size"):
        if getattr(args, flag) is not None:
            check(flag, getattr(args, flag), Count)
    if args.data:
        from hf_moe.data.prepare import open_sources

        open_sources(_data_settings(args))
    if args.json:
        path = args.json.expanduser()
        if path.is_dir() or (path.exists() and not args.overwrite and not _holds_figures(path)):
            raise FileExistsError(f"{path} exists. Choose another --json, or replace a file with --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)


def _holds_figures(path: Path) -> bool:
    """Return whether `path` is empty, or a file that this command wrote."""
    try:
        return not path.stat().st_size or {"loss", "base_loss"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False


def _data_settings(args: argparse.Namespace) -> Any:
    from hf_moe.data.settings import DataSettings

    splits = {"dataset_train_split": args.split, "dataset_test_split": args.split} if args.split else {}
    flags = {name: getattr(args, name) for name in (*_DATA_FLAGS, "dataset_fetch_images")}
    return DataSettings(args.data, **flags, **splits)


def _read_data(args: argparse.Namespace, tokenizer: Any, config: Any) -> Any:
    from hf_moe.data.prepare import evaluation_data
    from hf_moe.data.settings import longest_example
    from hf_moe.storage.processors import load_processor, trained_image_pixels

    settings = _data_settings(args)
    settings = replace(settings, max_image_pixels=settings.max_image_pixels or trained_image_pixels(args.model))
    processor = partial(load_processor, config, tokenizer, args.model, args.revision, args.base)
    return evaluation_data(settings, tokenizer, longest_example(settings, config), processor, args.limit)


def _harness(args: argparse.Namespace) -> Any:
    from hf_moe.reports.scores import Harness

    tasks = " ".join(args.tasks).replace(",", " ").split()
    options = {name: getattr(args, name) for name in ("limit", "num_fewshot", "apply_chat_template")}
    return Harness(tasks, args.include_path, args.batch_size or 8, **options)


def _leaves_base_alone(config: Any) -> bool:
    """Return whether turning this adapter off gives its base. PiSSA, for one, changes the base's weights."""
    keeps_weights = getattr(config, "init_lora_weights", None) in (True, False, "gaussian", "eva", "orthogonal")
    return config.peft_type == "LORA" and keeps_weights and config.bias == "none" and not config.layer_replication


def _score_base(
    args: argparse.Namespace, adapter: bool, tokenizer: Any, score: Callable[[Any], Scores]
) -> tuple[str, Scores]:
    """Load the base of the model that `args` name, and return its name and its scores."""
    from hf_moe.storage.bases import find_base
    from hf_moe.storage.opening import load_base
    from hf_moe.storage.origins import Origin, find_origin, load_origin

    if adapter:
        base = find_base(args.model, args.revision, args.base)
        return base.name_or_path, score(load_base(base, **loading_options(args)))
    origin = Origin(args.base) if args.base else find_origin(args.model, args.revision)
    _check_same_vocabulary(*origin, tokenizer)
    return origin.name, score(require_language_model(load_origin(origin, **loading_options(args)), origin.name))


def _check_same_vocabulary(name: str, revision: str | None, tokenizer: Any) -> None:
    """Raise unless the model `name` exists, and means the same by each of its tokens as `tokenizer` does."""
    from hf_moe.storage.adapters import is_adapter
    from hf_moe.storage.loading import read_config
    from hf_moe.storage.opening import load_result_tokenizer

    if not is_adapter(name, revision):
        read_config(name, revision)
    if (own := load_result_tokenizer(name, revision)) is not None:
        theirs, ours = ({index: token for token, index in one.get_vocab().items()} for one in (own, tokenizer))
        if any(ours.get(index) != token for index, token in theirs.items() if index < own.vocab_size):
            raise ValueError(f"{name} has another vocabulary, so its loss on the same tokens would mean nothing.")


def _table(figures: dict[str, Any]) -> str:
    """Lay the figures out with a column for the model, and one for its base if that was measured."""
    from hf_moe.reports.answers import printable
    from hf_moe.reports.figures import perplexity

    def column(loss: float | None, tasks: dict[str, dict[str, float]] | None) -> dict[str, float]:
        cells = {} if loss is None else {"Loss": loss, "Perplexity": perplexity(loss)}
        for task, metrics in (tasks or {}).items():
            cells |= {f"{task} {metric}": value for metric, value in metrics.items() if "_stderr" not in metric}
        return cells

    columns = {"Model": column(figures["loss"], figures.get("tasks"))}
    if figures["base"] is not None:
        columns["Base"] = column(figures["base_loss"], figures.get("base_tasks"))
    width = max(map(len, columns["Model"]), default=0)
    lines = [f"{name}: {figures[name.lower()]}" for name in columns]
    if "data" in figures:
        lines.append(f"Data: {figures['data']}, {figures['tokens']:,} tokens in {figures['rows']:,} rows")
    lines += ["", " " * width + "".join(f"{name:>12}" for name in columns)]
    for label in columns["Model"]:
        lines.append(f"{label:{width}}" + "".join(f" {cells.get(label, math.nan):11.4f}" for cells in columns.values()))
    return printable("\n".join(lines))


def _write_json(path: Path, figures: dict[str, Any]) -> None:
    from hf_moe.storage.folders import write_text

    # JSON has no NaN or infinity, so those become null.
    finite = json.loads(json.dumps(figures), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite, indent=2) + "\n")
