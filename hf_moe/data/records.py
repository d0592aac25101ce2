"""The records that a run learns from: a document, a prompt with its completion, a chat, or answers to compare."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

MAX_CHARACTERS = 64_000_000
MAX_VALUES = 1_000_000
MAX_DEPTH = 100
TOO_LONG = (
    f"the record is over {MAX_CHARACTERS:,} characters long, the limit. "
    "Split it into several, or save a long text as a .txt file, which has no limit."
)
TOO_MANY = f"the record holds over {MAX_VALUES:,} values, the limit. Split it, or remove its longest list."
TOO_DEEP = f"the record is nested too deeply: the limit is {MAX_DEPTH} levels. Store what is deeper as a string."

PASSAGE = 4000  # characters
_UP_TO_A_CUT = [re.compile(pattern, re.DOTALL) for pattern in (r".*\w(?= \w)", r".*\n(?=\S)", r".*(?=.)")]

Message = dict[str, Any]
"""A turn, whose `content` is text. If that holds `PICTURE`, the tuple under `pictures` has a `Picture` for each."""
PICTURE = "\ufdd0"  # a code point that Unicode keeps for a program's own use


@dataclass(frozen=True)
class Picture:
    """A picture in a chat. Its `repr` is part of the data's fingerprint, and so says nothing of where it lies.

    Attributes:
        source: Its path, its URL, or its file's bytes. Once it has been opened, a path is absolute and no URL is left.
        digest: That of its file's bytes, once it has been opened.
        size: Its width and height when it stands upright, likewise.
    """

    source: str | bytes = field(repr=False)
    digest: str = ""
    size: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Document:
    """Plain text, all of it learned. A long one comes as passages: a tokenizer needs 300 times a text's memory."""

    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Completion:
    """A prompt, which is only read, and the completion to learn."""

    prompt: str
    completion: str
    where: str = field(default="", compare=False, repr=False)

    @property
    def text(self) -> str:
        return self.prompt + self.completion


@dataclass(frozen=True)
class Chat:
    """A conversation in Transformers' form.

    Attributes:
        messages: Its turns.
        answers: The indexes of those that are learned.
        variables: What else its template is given, such as `tools`.
        where: Its file and line, for messages.
    """

    messages: list[Message]
    answers: list[int]
    variables: dict[str, Any] = field(default_factory=dict)
    where: str = field(default="", compare=False, repr=False)

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


Answered = Completion | Chat


@dataclass(frozen=True)
class Preference:
    """Two answers to one prompt, of which the `chosen` one is better."""

    chosen: Answered
    rejected: Answered


@dataclass(frozen=True)
class Judgement:
    """One answer to a prompt, and whether it is a good one."""

    example: Answered
    is_desirable: bool


@dataclass(frozen=True)
class Prompt:
    """A prompt for the model to answer: an `example` without an answer, and the other `columns` of its row."""

    example: Answered
    columns: dict[str, Any]


@dataclass(frozen=True)
class LeftOut:
    """A row that is not learned. `reason` completes the warning's "left out 3 rows, which ..."."""

    reason: str = "have no text or no answer"


Record = Document | Completion | Chat
"""A text to tokenize."""
AnyRecord = Record | Preference | Judgement | Prompt
"""What a row becomes, for any task."""


def texts_in(record: AnyRecord) -> list[Record]:
    """Return the documents, completions or chats that `record` is made of."""
    return (
        [record] if isinstance(record, Record) else [part for part in vars(record).values() if isinstance(part, Record)]
    )


def pictures_in(record: Record) -> list[Picture]:
    """Return the pictures of `record`, in their order."""
    messages = record.messages if isinstance(record, Chat) else []
    return [picture for message in messages for picture in message.get("pictures", ())]


@lru_cache(1024)
def fold(name: str) -> str:
    """Return a column's or a role's `name`, less its letter case and stray spaces."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def as_word(value: Any) -> str:
    """Return a number or a truth value, spelt the same whether it was stored as one or as a table's cell."""
    return str(value).strip().lower().removesuffix(".0")


def as_text(value: Any) -> str:
    """Return `value` as text, with accents joined to their letters, as in the text that tokenizers learn from."""
    # A float is refused: 1.50 has already become 1.5.
    if value is not None and type(value) not in (str, int):
        raise ValueError(f"expected text, not {value!r:.60}. Store it as a string.")
    text = "" if value is None else str(value)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(TOO_LONG)
    if half := find_half(text):
        raise ValueError(f"{half!a} is half of a character, cut off from the rest. Remove it.")
    return unicodedata.normalize("NFC", text)


def check_size(decoded: Any) -> None:
    """Raise if `decoded` JSON holds more values, or more levels of them, than a record may."""
    level, count = [decoded], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, list | dict)]
        if not containers:
            return
        if (count := count + sum(map(len, containers))) > MAX_VALUES:
            raise ValueError(TOO_MANY)
        level = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


def find_half(text: str) -> str | None:
    """Return the first lone surrogate in `text`, if there is one. No tokenizer takes it."""
    return half[0] if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)) else None


def passages(blocks: Iterable[str]) -> Iterator[Document]:
    """Cut a document, which comes in `blocks` of `PASSAGE` characters, into passages of about that length.

    A cut falls between two words, where a tokenizer cuts anyway. Failing that, it falls at a line's end or anywhere.
    """
    text, starts = "", True
    for block in _stripped(blocks):
        text += block
        if len(text) > PASSAGE:
            cut = next(filter(None, (pattern.match(text, PASSAGE // 2) for pattern in _UP_TO_A_CUT))).end()
            yield Document(as_text(text[:cut]), starts, ends=False)
            text, starts = text[cut:], False
    if text:
        yield Document(as_text(text), starts)


def _stripped(blocks: Iterable[str]) -> Iterator[str]:
    """Drop the white space around the document, holding each stretch of it back until text follows."""
    held: list[str] | None = None
    for block in blocks:
        if body := block.rstrip():
            yield from [body.lstrip()] if held is None else [*held, body]
            held = []
        if held is not None:
            held.append(block[len(body) :])
