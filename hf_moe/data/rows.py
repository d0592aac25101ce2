"""Make the rows of a source, note facts about them on the way, and keep both in the `datasets` cache."""

import dataclasses
import hashlib
import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher

from hf_moe.data.formats.base import Encoding, RowFormat
from hf_moe.data.packing import Row, count_learned, is_packed
from hf_moe.data.pictures.opening import stamp_of
from hf_moe.data.records import AnyRecord, Chat, Document, pictures_in, texts_in
from hf_moe.data.sources import Source

logger = logging.getLogger(__name__)


@dataclass
class Facts:
    """What is noted of a source while its rows are made."""

    rows: int = 0
    tokens: int = 0
    learned_tokens: int = 0
    digest: str = ""
    largest_id: int = 0
    longest_row: int = 0
    longest_sequence: int = 0
    pictures: int = 0
    picture_files: list[str] = field(default_factory=list)
    picture_stamp: str = ""
    has_chats: bool = False
    has_prompts: bool = False
    has_packed_rows: bool = False
    end_ids: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def make_rows(
    format: RowFormat,
    encoding: Encoding,
    source: Source,
    start: int = 0,
    stop: int | None = None,
    facts: Facts | None = None,
) -> Iterator[Row]:
    """Yield the rows of `source` from `start` up to `stop`, and note in `facts` what they hold."""
    encoding, facts = dataclasses.replace(encoding), facts or Facts()  # Each reading has a template of its own.
    rows = format.rows(_noted(source, facts), encoding)
    for row in itertools.islice(rows, start, stop):
        facts.rows += 1
        facts.pictures += len(row.get("pictures", ()))
        sequences = format.sequences(row).values()
        lengths = [len(sequence["input_ids"]) for sequence in sequences]
        facts.longest_row = max(facts.longest_row, sum(lengths))
        facts.longest_sequence = max(facts.longest_sequence, *lengths)
        for sequence in sequences:
            facts.tokens += len(sequence["input_ids"])
            facts.learned_tokens += count_learned(sequence)
            facts.largest_id = max(facts.largest_id, *sequence["input_ids"])
            facts.has_packed_rows |= "position_ids" in sequence and is_packed(sequence)
        yield row if encoding.vision is None else {"pictures": []} | row
    facts.end_ids = sorted(encoding.template.end_ids)


def _noted(records: Iterable[AnyRecord], facts: Facts) -> Iterator[AnyRecord]:
    # The records are hashed and not their tokens, since many templates write today's date.
    for record in records:
        facts.has_chats |= isinstance(texts_in(record)[0], Chat)
        facts.has_prompts |= not isinstance(record, Document)
        sources = (picture.source for picture in pictures_in(texts_in(record)[0]))
        facts.picture_files += (source for source in sources if isinstance(source, str))
        facts.digest = digest_of([facts.digest, *(value for key, value in vars(record).items() if key != "where")])
        yield record


def digest_of(values: list[Any]) -> str:
    """Return a digest of `values`, by their JSON or else their `repr`."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def store_rows(
    rows: Callable[..., Iterator[Row]], features: datasets.Features, key: tuple, batch: int
) -> tuple[datasets.Dataset, Facts]:
    """Write the rows to the `datasets` cache, `batch` at a time and once for all ranks and runs, and map them back.

    One more row at the end holds the facts, so that a run that finds the cache gives the same figures and warnings.
    """

    def with_facts() -> Iterator[dict[str, Any]]:
        facts = Facts()
        with holding_warnings(facts.warnings):
            yield from (row | {"facts": None} for row in rows(facts=facts))
        facts.picture_stamp = stamp_of(facts.picture_files)
        yield dict.fromkeys(features) | {"facts": json.dumps(asdict(facts))}

    code = sorted(file.read_bytes() for file in Path(__file__).parent.rglob("*.py"))
    stored = datasets.Features(features | {"facts": datasets.Value("string")})
    fingerprint = Hasher.hash((key, code))
    try:
        dataset = datasets.Dataset.from_generator(with_facts, stored, fingerprint=fingerprint, writer_batch_size=batch)
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None
    facts = Facts(**json.loads(dataset[-1]["facts"]))
    # Which pictures the rows depend on is known only now, and any of them may have changed since they were stored.
    if (stamp := stamp_of(facts.picture_files)) != facts.picture_stamp:
        return store_rows(rows, features, (key, stamp), batch)
    for warning in facts.warnings:
        logger.warning(warning)
    return dataset.remove_columns("facts"), facts


@contextmanager
def holding_warnings(warnings: list[str]) -> Iterator[None]:
    """Add the warnings that this package gives within the block to `warnings`, and show none."""
    package, handler = logging.getLogger(__package__), BufferingHandler(sys.maxsize)
    before = package.handlers, package.propagate
    package.handlers, package.propagate = [handler], False
    try:
        yield
    finally:
        package.handlers, package.propagate = before
        warnings += (record.getMessage() for record in handler.buffer)
