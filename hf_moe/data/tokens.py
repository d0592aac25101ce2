"""From records to tokens, with labels only where there is something to learn."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_moe.data.chats.template import ChatTemplate, Span
from hf_moe.data.records import Chat, Completion, Document, Record

IGNORED = -100
_BATCH = 100_000  # characters


class Tokenized(NamedTuple):
    record: Record
    ids: list[int]
    labels: list[int]


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The token with which `tokenizer` opens a text, if it does."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def tokenize(
    records: Iterable[Record], tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, max_length: int
) -> Iterator[Tokenized]:
    """Tokenize each record as one string, as the model will meet it, and find what to learn by its characters.

    Of a completion or a chat that is far longer than `max_length` tokens, only a start that is longer too comes back.
    """
    bos, eos = opening_ids(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for batch in _batches(records, tokenizer, template, max_length):
        texts = [text for _, text, _ in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for (record, _, spans), ids, offsets in zip(batch, encoded.input_ids, encoded.offset_mapping, strict=True):
            labels = list(ids) if isinstance(record, Document) else [IGNORED] * len(ids)
            for start, stop in spans:
                first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
                last = bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])
                labels[first:last] = ids[first:last]
                if isinstance(record, Chat) and last > first and offsets[last - 1][1] >= stop:
                    labels[last - 1] = template.relabelled.get(ids[last - 1], ids[last - 1])
            if not isinstance(record, Chat):
                # Text that was rendered beforehand brings these tokens along.
                opening = bos * (getattr(record, "starts", True) and ids[:1] != bos)
                closing = eos * (getattr(record, "ends", True) and ids[-1:] != eos)
                ids, labels = opening + ids + closing, [IGNORED] * len(opening) + labels + closing
            yield Tokenized(record, ids, labels)


def _batches(
    records: Iterable[Record], tokenizer: PreTrainedTokenizerBase, template: ChatTemplate, max_length: int
) -> Iterator[list[tuple[Record, str, list[Span]]]]:
    batch, size = [], 0
    for record in records:
        text, spans = template.render(record) if isinstance(record, Chat) else (record.text, [])
        if isinstance(record, Completion):
            spans = [(len(record.prompt), len(text) + 1)]
        if not isinstance(record, Document):
            text = _start_of(text, tokenizer, max_length)
        batch.append((record, text, spans))
        if (size := size + len(text)) > _BATCH or len(batch) == 64:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _start_of(text: str, tokenizer: PreTrainedTokenizerBase, max_length: int) -> str:
    """Enough of `text` that its first `max_length` tokens lie well before the cut."""
    size = _BATCH + 4 * max_length
    while size < len(text) and len(tokenizer(text[:size], verbose=False).input_ids) < max_length + 100:
        size *= 2
    return text[:size]
