"""Turn records into tokens, with labels only where there is something to learn."""

import bisect
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_moe.data.chats.template import ChatTemplate, Span
from hf_moe.data.pictures.vision import Rendered, Vision
from hf_moe.data.records import Chat, Completion, Document, Picture, Record, pictures_in

logger = logging.getLogger(__name__)

IGNORED = -100
_BATCH = 100_000  # characters


class PlacedPicture(NamedTuple):
    """A picture, whose tokens are those from `start` up to `stop`."""

    picture: Picture
    start: int
    stop: int


class Tokenized(NamedTuple):
    """A record with its token ids, and for each a label that is `IGNORED` unless the token is learned."""

    record: Record
    ids: list[int]
    labels: list[int]
    pictures: Sequence[PlacedPicture] = ()


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the token with which `tokenizer` opens a text, if it does."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def tokenize(
    records: Iterable[Record],
    tokenizer: PreTrainedTokenizerBase,
    template: ChatTemplate,
    max_length: int,
    vision: Vision | None = None,
) -> Iterator[Tokenized]:
    """Tokenize each record as one string, as the model will meet it, and find what to learn by its characters.

    Of a completion or a chat that is far longer than `max_length` tokens, only a start that is longer too comes back.
    Records with pictures need `vision`.
    """
    bos, eos = opening_ids(tokenizer), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for batch in _batches(records, tokenizer, template, max_length, vision):
        texts = [rendered.text for _, rendered in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for (record, rendered), ids, offsets in zip(batch, encoded.input_ids, encoded.offset_mapping, strict=True):
            labels = list(ids) if isinstance(record, Document) else [IGNORED] * len(ids)
            for start, stop in rendered.learned:
                first, last = _tokens_within(offsets, start, stop)
                labels[first:last] = ids[first:last]
                if isinstance(record, Chat) and last > first and offsets[last - 1][1] >= stop:
                    labels[last - 1] = template.relabelled.get(ids[last - 1], ids[last - 1])
            if not isinstance(record, Chat):
                # Text that was rendered beforehand brings these tokens along.
                opening = bos * (getattr(record, "starts", True) and ids[:1] != bos)
                closing = eos * (getattr(record, "ends", True) and ids[-1:] != eos)
                ids, labels = opening + ids + closing, [IGNORED] * len(opening) + labels + closing
            pictures = zip(pictures_in(record), rendered.pictures, strict=True)
            placed = [PlacedPicture(picture, *_tokens_within(offsets, *span)) for picture, span in pictures]
            yield Tokenized(record, ids, labels, placed)


def within_length(examples: Iterable[Tokenized], max_length: int, cut: bool) -> Iterator[Tokenized]:
    """Pass `examples` on. A completion or a chat of over `max_length` tokens is `cut` there, or else refused.

    A cut that would fall within a picture falls before it.
    """
    shortened = dropped = 0
    try:
        for example in examples:
            record, ids, labels, pictures = example
            end = min([max_length, *(placed.start for placed in pictures if placed.stop > max_length)])
            if isinstance(record, Document) or len(ids) <= max_length:
                yield example
            elif not cut:
                raise ValueError(
                    f"{record.where}: the example is longer than the model's {max_length:,} positions. Shorten or "
                    f"remove it, or set max_length: {max_length} to cut it there."
                )
            elif any(label != IGNORED for label in labels[1:end]):
                shortened += 1
                yield Tokenized(record, ids[:end], labels[:end], [placed for placed in pictures if placed.start < end])
            else:
                dropped += 1
    finally:  # a stream may be left long before its end
        advice = "Raise or remove it to learn all."
        if shortened:
            logger.warning(f"{shortened:,} example(s) were cut to max_length={max_length}. {advice}")
        if dropped:
            logger.warning(
                f"{dropped:,} example(s) were left out, as the prompt fills max_length={max_length}. {advice}"
            )


def _tokens_within(offsets: Sequence[Span], start: int, stop: int) -> Span:
    """Return the span of the tokens that overlap the characters from `start` up to `stop`."""
    first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
    return first, bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])


def _batches(
    records: Iterable[Record],
    tokenizer: PreTrainedTokenizerBase,
    template: ChatTemplate,
    max_length: int,
    vision: Vision | None,
) -> Iterator[list[tuple[Record, Rendered]]]:
    batch, size = [], 0
    for record in records:
        text, spans = template.render(record) if isinstance(record, Chat) else (record.text, [])
        if isinstance(record, Completion):
            spans = [(len(record.prompt), len(text) + 1)]
        rendered = Rendered(text, spans, []) if vision is None else vision.expand(record, text, spans)
        if not isinstance(record, Document):
            rendered = rendered._replace(text=_start_of(rendered.text, tokenizer, max_length))
        batch.append((record, rendered))
        if (size := size + len(rendered.text)) > _BATCH or len(batch) == 64:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _start_of(text: str, tokenizer: PreTrainedTokenizerBase, max_length: int) -> str:
    """Return enough of `text` that its first `max_length` tokens lie well before the cut."""
    size = _BATCH + 4 * max_length
    while size < len(text) and len(tokenizer(text[:size], verbose=False).input_ids) < max_length + 100:
        size *= 2
    return text[:size]
