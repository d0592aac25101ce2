"""The training rows and the held-out rows of a run."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources

import datasets
import numpy as np
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from hf_moe.data.records import Columns
from hf_moe.data.settings import DataSettings
from hf_moe.data.sources import Source, open_splits, pick_split
from hf_moe.data.tokens import Row, pack, tokenize

HELD_OUT_SHARE = 0.05
_FEATURES = datasets.Features({name: datasets.List(datasets.Value("int32")) for name in ("input_ids", "labels")})


def open_sources(settings: DataSettings) -> tuple[Source, Source | None]:
    """The data to train on, and to evaluate on if there is any apart from it."""
    columns = Columns(settings.dataset_text_field, settings.dataset_prompt_field, settings.dataset_completion_field)
    open_ = partial(
        open_splits, columns=columns, encoding=settings.dataset_encoding, streaming=settings.dataset_streaming
    )
    splits = open_(settings.dataset_name, config=settings.dataset_config)
    train = pick_split(splits, settings.dataset_train_split, "dataset_train_split")
    if settings.eval_dataset_name:
        splits = open_(settings.eval_dataset_name)
    if settings.dataset_test_split:
        return train, pick_split(splits, settings.dataset_test_split, "dataset_test_split")
    usual = ["validation", "test", *(splits if settings.eval_dataset_name else ())]
    return train, next((splits[name] for name in usual if splits.get(name, train) is not train), None)


def prepare(
    train: Source,
    held_out: Source | None,
    tokenizer: PreTrainedTokenizerBase,
    settings: DataSettings,
    max_length: int,
    seed: int = 0,
) -> tuple[datasets.Dataset | datasets.IterableDataset, datasets.Dataset]:
    """Tokenize and pack. Without `held_out`, rows are taken out of `train`: the same ones, whatever the `seed`."""
    rows = partial(_rows, tokenizer, max_length, settings.packing)  # not a closure: loader workers may be spawned

    def require(found: int, needed: int, source: Source) -> None:
        if found < needed:
            raise ValueError(
                f"{source.name} gives {found} row(s) of up to max_length={max_length} tokens with something to learn, "
                f"and a run needs {needed}. Add data or lower max_length; raise it if prompts fill the rows."
            )

    def share_of(total: int) -> int:
        require(total, 2, train)
        return min(math.ceil(HELD_OUT_SHARE * total), settings.max_eval_samples)

    if held_out is not None:
        evaluation = list(rows(held_out, stop=settings.max_eval_samples))
        require(len(evaluation), 1, held_out)
    if settings.dataset_streaming:
        if held_out is None:
            head = list(rows(train, stop=math.ceil(settings.max_eval_samples / HELD_OUT_SHARE)))
            evaluation = head[: share_of(len(head))]
        # After IterableDataset.skip, some releases of `datasets` cannot reshuffle for a second epoch.
        start = len(evaluation) if held_out is None else 0
        stream = datasets.IterableDataset.from_generator(partial(rows, train, start), _FEATURES)
        return stream.shuffle(seed=seed), datasets.Dataset.from_list(evaluation, _FEATURES)

    stored = _store(partial(rows, train), key=(train.version, tokenizer, max_length, settings.packing))
    if held_out is not None:
        require(len(stored), 1, train)
        return stored, datasets.Dataset.from_list(evaluation, _FEATURES)
    count, order = share_of(len(stored)), np.random.default_rng(0).permutation(len(stored))
    return stored.select(order[count:], keep_in_memory=True), stored.select(order[:count], keep_in_memory=True)


def _rows(
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    packing: bool | None,
    source: Source,
    start: int = 0,
    stop: int | None = None,
) -> Iterator[Row]:
    return itertools.islice(pack(tokenize(source, tokenizer), max_length, packing), start, stop)


def _store(rows: Callable[[], Iterator[Row]], key: tuple) -> datasets.Dataset:
    """Write the rows to the `datasets` cache, once for all ranks and runs, and map them from there."""
    if next(rows(), None) is None:
        return datasets.Dataset.from_list([])
    code = sorted(file.read_bytes() for file in resources.files(__package__).iterdir() if file.name.endswith(".py"))
    try:
        return datasets.Dataset.from_generator(rows, _FEATURES, fingerprint=Hasher.hash((key, code)))
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None
