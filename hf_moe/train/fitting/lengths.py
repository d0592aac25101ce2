"""How many tokens the micro-batches of a run will hold, judged by a sample of its rows."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from statistics import quantiles
from typing import NamedTuple, Self

from hf_moe.data.prepare import Data
from hf_moe.train.passes.joining import divide

_SAMPLED_ROWS, _DRAWN_MICRO_BATCHES, _LEAST_DRAWN_UPDATES = 256, 1024, 4

Row = tuple[int, ...]
"""The lengths of the sequences that the model reads for one row of data, such as a chosen and a rejected one."""


class Sample(NamedTuple):
    """What a plan knows of a run's data.

    Attributes:
        rows: Some rows from all over it.
        longest: Its longest row, among the held-out ones too.
        row_count: How many rows it has, or None for a stream.
        has_pictures: Whether its batches hold pictures.
    """

    rows: list[Row]
    longest: Row
    row_count: int | None
    has_pictures: bool = False

    @classmethod
    def of(cls, data: Data) -> Self:
        """Take a sample of `data`. A stream is judged by its held-out rows, which are at hand."""
        source, row_count = (data.held_out, None) if data.counts is None else (data.train, data.counts.rows)
        taken = (source[place] for place in range(0, len(source), math.ceil(len(source) / _SAMPLED_ROWS)))
        rows = [tuple(len(sequence["input_ids"]) for sequence in data.format.sequences(row).values()) for row in taken]
        longest = (data.longest_sequence, data.longest_row - data.longest_sequence)[: len(rows[0])]
        return cls(rows, longest, row_count, has_pictures=data.vision is not None)

    def with_completions(self, tokens: int) -> Self:
        """Return this sample of prompts with so many `tokens` written after each."""
        return self._replace(rows=[(sum(row) + tokens,) for row in self.rows], longest=(sum(self.longest) + tokens,))


class LongestPasses(NamedTuple):
    """The tokens of the longest pass that opens an update, and of the longest that follows another, or 0."""

    first: int
    later: int


@dataclass(frozen=True)
class Lengths:
    """The tokens in a run's micro-batches.

    Attributes:
        updates: Those of each micro-batch, for some updates drawn at random.
        longest_micro_batch: Those of a micro-batch that has the longest row. No pass can be shorter.
        longest_sequence: Those of the longest sequence.
    """

    updates: list[list[int]]
    longest_micro_batch: int
    longest_sequence: int

    @classmethod
    def draw(cls, sample: Sample, batch_size: int, micro_batches: int, is_padded: bool) -> Self:
        """Draw updates of so many `micro_batches`, each of which has `batch_size` rows of the `sample`."""
        rows, longest = sample.rows, sample.longest

        def tokens(batch: list[Row]) -> int:
            sequences = list(itertools.chain(*batch))
            return len(sequences) * max(sequences) if is_padded else sum(sequences)

        random, count = Random(0), max(_DRAWN_MICRO_BATCHES // micro_batches, _LEAST_DRAWN_UPDATES)
        updates = [[tokens(random.choices(rows, k=batch_size)) for _ in range(micro_batches)] for _ in range(count)]
        with_the_longest = tokens([longest, *random.choices(rows, k=batch_size - 1)])
        return cls(updates, max(with_the_longest, *map(max, updates)), max(longest))

    @property
    def micro_batches(self) -> int:
        """How many an update has."""
        return len(self.updates[0])

    @cached_property
    def vary(self) -> bool:
        """Whether updates differ in their length."""
        return len(set(map(sum, self.updates))) > 1

    @cached_property
    def usual_updates(self) -> list[int]:
        """The tokens of an update at each decile."""
        return [round(tokens) for tokens in quantiles(map(sum, self.updates), n=10, method="inclusive")]

    def longest_passes(self, most_tokens: int | None) -> LongestPasses:
        """Return the longest passes of a run that joins its micro-batches up to `most_tokens`, if at all."""
        first, later = self.longest_micro_batch, 0
        for update in self.updates:
            opening, *others = (sum(update[part]) for part in divide(update, most_tokens or 0))
            first = max(first, opening)
            if others:
                later = max(later, self.longest_micro_batch, *others)
        return LongestPasses(first, later)
