"""Laying the examples of several micro-batches end to end, in one row."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.compat.trainer import IGNORE_INDEX
from hf_moe.prepare.sites.losses import MicroBatches
from hf_moe.prepare.unpadding.pictures import PICTURE_INPUTS, TOKEN_TYPES


class Tokens(NamedTuple):
    """The real tokens of one micro-batch, on the host. Each tensor has an entry for each token.

    Attributes:
        pictures: The micro-batch's `PICTURE_INPUTS`, if it has any, on the device where they came.
    """

    ids: Tensor
    labels: Tensor
    positions: Tensor
    opens_example: Tensor
    types: Tensor
    pictures: dict[str, Tensor]

    @classmethod
    def of(cls, batch: Mapping[str, Tensor]) -> Self:
        """Take the tokens of a `batch` that is padded on the right, and whose rows may be packed."""
        pictures = {name: batch[name] for name in PICTURE_INPUTS if name in batch}
        batch = {name: value.cpu() for name, value in batch.items() if name not in pictures}
        ids, is_real = batch["input_ids"], batch["attention_mask"].bool()
        positions = batch.get("position_ids", torch.arange(ids.shape[1])).expand_as(ids)
        opens = functional.pad(batch.get("seq_idx", torch.zeros_like(ids)).diff() != 0, (1, 0), value=True)
        labels = batch["labels"].where(~opens, IGNORE_INDEX)  # The example before would have to predict them.
        real = partial(torch.masked_select, mask=is_real)  # Plain indexing would wake all of torch's threads.
        types = real(batch.get(TOKEN_TYPES, torch.zeros_like(ids)))
        pictures = pictures if types.any() else {}  # A picture within the padding goes with it.
        return cls(real(ids), real(labels), real(positions), real(opens), types, pictures)

    def count_labels(self) -> int:
        return int((self.labels != IGNORE_INDEX).sum())


def join(micro_batches: Sequence[Tokens]) -> tuple[dict[str, Tensor], MicroBatches]:
    """Return the inputs of one pass over these micro-batches, and how its router losses are to be taken."""

    def row_of(field: str) -> Tensor:
        return torch.cat([getattr(tokens, field) for tokens in micro_batches])[None]

    inputs = {"input_ids": row_of("ids"), "labels": row_of("labels")}
    inputs["seq_idx"] = row_of("opens_example").cumsum(1).int()
    if pictures := [tokens.pictures for tokens in micro_batches if tokens.pictures]:  # which decide on the positions
        inputs |= {name: torch.cat([each[name] for each in pictures]) for name in PICTURE_INPUTS}
        inputs[TOKEN_TYPES] = row_of("types")
    else:
        inputs["position_ids"] = row_of("positions")
    label_counts = [tokens.count_labels() for tokens in micro_batches]
    weights = [count / max(sum(label_counts), 1) for count in label_counts]
    return inputs, MicroBatches([len(tokens.ids) for tokens in micro_batches], weights)


def sum_of_means(micro_batches: Sequence[Tokens], logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
    """Return the sum of the micro-batches' mean cross-entropies, from their joined pass.

    After `micro_batches`, it takes the arguments of a model's `loss_function`.
    """
    shares = [torch.full((len(tokens.ids),), 1 / max(tokens.count_labels(), 1)) for tokens in micro_batches]
    targets = functional.pad(labels, (-1, 1), value=IGNORE_INDEX).flatten().to(logits.device)
    # With these calls a prepared model still takes its logits a chunk at a time.
    losses = functional.cross_entropy(logits.float().view(-1, logits.shape[-1]), targets, reduction="none")
    return (losses * torch.cat(shares).to(losses.device)).sum()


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
