"""Laying the examples of several micro-batches end to end, in one row."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.compat.trainer import IGNORE_INDEX
from hf_moe.prepare.sites.losses import MicroBatches


class Tokens(NamedTuple):
    """The real tokens of one micro-batch, on the host. Each field has an entry for each token."""

    ids: Tensor
    labels: Tensor
    positions: Tensor
    opens_example: Tensor

    @classmethod
    def of(cls, batch: Mapping[str, Tensor]) -> Self:
        """Take the tokens of a `batch` that is padded on the right, and whose rows may be packed."""
        batch = {name: value.cpu() for name, value in batch.items()}
        ids, is_real = batch["input_ids"], batch["attention_mask"].bool()
        positions = batch.get("position_ids", torch.arange(ids.shape[1])).expand_as(ids)
        opens = functional.pad(batch.get("seq_idx", torch.zeros_like(ids)).diff() != 0, (1, 0), value=True)
        labels = batch["labels"].where(~opens, IGNORE_INDEX)  # The example before would have to predict them.
        return cls(ids[is_real], labels[is_real], positions[is_real], opens[is_real])


def join(micro_batches: Sequence[Tokens]) -> tuple[dict[str, Tensor], MicroBatches]:
    """Return the inputs of one pass over these micro-batches, and how its router losses are to be taken."""
    ids, labels, positions, opens_example = (torch.cat(field)[None] for field in zip(*micro_batches, strict=True))
    inputs = {"input_ids": ids, "labels": labels, "position_ids": positions, "seq_idx": opens_example.cumsum(1).int()}
    label_counts = [int((tokens.labels != IGNORE_INDEX).sum()) for tokens in micro_batches]
    weights = [count / max(sum(label_counts), 1) for count in label_counts]
    return inputs, MicroBatches([len(tokens.ids) for tokens in micro_batches], weights)


def count_passes(lengths: Sequence[int], most_tokens: int) -> int:
    """Return how many passes `divide` makes of micro-batches of these `lengths`."""
    return len(_fill_in_order(lengths, most_tokens))


def divide(lengths: Sequence[int], most_tokens: int) -> list[slice]:
    """Divide micro-batches of these `lengths` into the fewest passes of at most `most_tokens`, as evenly as can be.

    They keep their order, and none is split: one that is longer than `most_tokens` has a pass of its own.
    """
    fewest = count_passes(lengths, most_tokens)
    least_limit = bisect_left(range(most_tokens), True, key=lambda limit: count_passes(lengths, limit) == fewest)
    return _fill_in_order(lengths, least_limit)


def _fill_in_order(lengths: Sequence[int], most_tokens: int) -> list[slice]:
    starts, tokens = [0], 0
    for place, length in enumerate(lengths):
        if tokens and tokens + length > most_tokens:
            starts.append(place)
            tokens = 0
        tokens += length
    return [slice(start, stop) for start, stop in pairwise([*starts, len(lengths)])]
