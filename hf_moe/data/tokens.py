"""From records to rows of tokens, with labels only where there is something to learn."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jinja2
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_moe.data.records import Chat, Completion, Document, Message, Record

logger = logging.getLogger(__name__)

IGNORED = -100
Row = dict[str, list[int]]
_MARK = "\ue000"  # a private-use character

# For base models. It needs no new token, so the embeddings stay as they are.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class Tokenized(NamedTuple):
    record: Record
    ids: list[int]
    labels: list[int]


def tokenize(records: Iterable[Record], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokenized]:
    """Tokenize each record as one string, as the model will meet it, and find what to learn by its characters."""
    bos = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    records = iter(records)
    while batch := list(itertools.islice(records, 64)):
        texts = [_render(record.messages, tokenizer) if isinstance(record, Chat) else record.text for record in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for record, text, ids, offsets in zip(batch, texts, encoded.input_ids, encoded.offset_mapping, strict=True):
            if isinstance(record, Document):
                ids = bos * record.starts + ids + eos * record.ends
                yield Tokenized(record, ids, ids)
            elif isinstance(record, Completion):
                read = len(bos) + sum(end <= len(record.prompt) for _, end in offsets)
                ids = bos + ids + eos
                yield Tokenized(record, ids, [IGNORED] * read + ids[read:])
            else:
                labels = [IGNORED] * len(ids)
                for answer in record.answers:
                    start, end = _span_of(answer, record.messages, text, tokenizer)
                    first = sum(token_end <= start for _, token_end in offsets)
                    last = sum(token_start < end for token_start, _ in offsets)
                    labels[first:last] = ids[first:last]
                yield Tokenized(record, ids, labels)


def pack(examples: Iterable[Tokenized], max_length: int, packing: bool | None) -> Iterator[Row]:
    """Lay examples out in rows of at most `max_length` tokens.

    A document flows on into the next row. A completion or a chat is never parted from its prompt: it starts a new row
    if it does not fit, and is cut short if it fits in none. Examples share a row if `packing`; by default documents do.
    """
    ids: list[int] = []
    labels: list[int] = []
    too_long = 0

    def take(count: int) -> Iterator[Row]:
        for start in range(0, count, max_length):
            row = {"input_ids": ids[start : start + max_length], "labels": labels[start : start + max_length]}
            if any(label != IGNORED for label in row["labels"][1:]):  # nothing predicts a row's first token
                yield row
        del ids[:count], labels[:count]

    for record, new_ids, new_labels in examples:
        flows = isinstance(record, Document)
        shares = flows if packing is None else packing
        if not flows:
            too_long += len(new_ids) > max_length
            new_ids, new_labels = new_ids[:max_length], new_labels[:max_length]
            if not shares or len(ids) + len(new_ids) > max_length:
                yield from take(len(ids))
        ids += new_ids
        labels += new_labels
        keeps_rest = shares or (isinstance(record, Document) and not record.ends)
        yield from take(len(ids) - len(ids) % max_length if keeps_rest else len(ids))
    yield from take(len(ids))
    if too_long:
        logger.warning(f"{too_long:,} example(s) were cut to max_length={max_length}. Raise it to learn them whole.")


def collate(rows: list[Row]) -> dict[str, torch.Tensor]:
    """Pad rows on the right. The mask hides the padding, so the tokenizer needs no token for it."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = [torch.tensor(row["labels"]) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def _render(messages: list[Message], tokenizer: PreTrainedTokenizerBase) -> str:
    if tokenizer.chat_template is None:
        raise ValueError("the data has chats, but the tokenizer has no chat template. Set chat_template_path.")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except jinja2.TemplateError as error:
        raise ValueError(f"the chat template refuses {messages!r:.120}: {error}") from None


def _span_of(turn: int, messages: list[Message], text: str, tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """Where a turn stands in the rendered chat: the part that changes when the turn is replaced.

    Few templates mark the assistant's text, and rendering a prefix of the chat misleads where a template treats the
    last turn differently, as those of reasoning models do.
    """
    stand_in = [*messages[:turn], {"role": "assistant", "content": _MARK}]
    other = _render([*stand_in, *messages[turn + 1 :]], tokenizer)
    start = _shared_length(text, other)
    end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
    # What closes the turn is learned too, or the model would never stop.
    closing = _render(stand_in, tokenizer).partition(_MARK)[2]
    return start, end + _shared_length(text[end:], closing.rstrip() or closing)


def _shared_length(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
