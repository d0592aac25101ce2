"""JSON and JSON Lines, one record at a time, whichever of the two a file's name promises.

The parser is json-stream's. Unlike yajl it takes the NaN that Python writes, and unlike Arrow it adds no keys.
"""

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from json_stream import load_many, to_standard_types
from json_stream.base import StreamingJSONList, StreamingJSONObject
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from hf_moe.data.columns import Columns
from hf_moe.data.records import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_LONG, TOO_MANY

logger = logging.getLogger(__name__)

_STRAY_BOM = re.compile(r"\ufeff(?<![^]}]\ufeff)(?=[{[\s])")  # between the records of files that were joined with `cat`
_LONGEST_HELD = 2_000_000  # characters of rows inside an object, before it is taken for their wrapper

# The parser refuses half of a surrogate pair, as a text that was cut inside an emoji has it. In a column that is not
# used it does no harm, so it goes through the parser behind a code point that Unicode reserves for such purposes.
_MASK = "\ufdd0"
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]|u(?P<half>d[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_WHOLE_ESCAPES = re.compile(r"(?:[^\\]++|(?=.{12})\\(?:ud[89ab]..\\ud[c-f]|.))*+", re.IGNORECASE)


def read_json(file: TextIO, path: Path, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Yield the items of an array, or values that follow one another, each with the line that it starts on."""
    feed = _Feed(file, path)
    try:
        for number, value in enumerate(load_many(feed, tokenizer=_Feed.tokens)):
            if number == 1 and isinstance(value, StreamingJSONList):
                logger.warning(f"{path} holds several arrays. Each of their items is read as a row of its own.")
            for item in value if isinstance(value, StreamingJSONList) else [value]:
                line = feed.open_record()
                if isinstance(item, StreamingJSONObject):
                    yield from _unwrapped(item, feed, columns)
                else:
                    yield line, to_standard_types(item)
                feed.start = None
    except (ValueError, OSError) as error:
        cause = str(error).partition(" at index")[0]
        advice = "The file was probably cut short" if "end of file" in cause.lower() else "Mend it"
        start = (feed.start or feed.place)[1].strip()[:40]
        problem = f"the record that starts {start!r} is not valid JSON: {cause}. {advice}."
        raise feed.failure or feed.fail(problem) from None


def _unwrapped(value: StreamingJSONObject, feed: "_Feed", columns: Columns) -> Iterator[tuple[int, Any]]:
    """`value` itself, or the rows that it wraps, as in the {"data": [...]} of many exports."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and bool(columns.found_in(value))

    line = feed.place[0]
    fields: dict[str, Any] = {}
    wrapped: dict[str, list[tuple[int, Any]]] = {}  # the lists of rows, of which long ones are passed on at once
    for key, item in value.items():
        if not isinstance(item, StreamingJSONList) or columns.found_in([*fields, key]):
            fields[key] = to_standard_types(item)
            continue
        items, held = iter(item), []
        for row in items:
            held.append((feed.place[0], to_standard_types(row)))
            if feed.characters > _LONGEST_HELD and is_row(held[0][1]):
                yield from held
                yield from ((feed.open_record(), to_standard_types(row)) for row in items)
                held = wrapped[key] = []
        fields[key] = [row for _, row in held]
        if held and is_row(held[0][1]):
            wrapped[key] = held
    if len(wrapped) == 1 and not is_row(fields):
        yield from wrapped.popitem()[1]
    elif wrapped and not (is_row(fields) and all(wrapped.values())):
        feed.start = line, ""
        raise feed.fail(f"the object holds rows under {list(wrapped)}, and more. Give each list a file of its own.")
    else:
        yield line, fields


class _Feed(io.TextIOBase):
    """Gives the parser a line at a time, to know where it is, and stops it at a record that is past a limit."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.place = (0, "\n")  # the last line's number, and its text
        self.start: tuple[int, str] | None = None  # the place of the record being read
        self.characters = self.values = 0  # in that record
        self.failure: BaseException | None = None  # which the parser hands on as an OSError
        self.held = ""  # the end of a piece of a long line, which may be a part of an escape
        self.has_halves = False

    def open_record(self) -> int:
        self.start, self.characters, self.values = self.place, 0, 0
        return self.place[0]

    def read(self, size: int = -1, /) -> str:  # type: ignore[override]
        try:
            piece = _STRAY_BOM.sub(" ", self.held + self.file.readline(size - len(self.held)))
        except BaseException as error:
            self.failure = error
            raise
        whole = _WHOLE_ESCAPES.match(piece) if len(piece) == size > 12 and piece[-1] != "\n" else None
        piece, self.held = (whole[0], piece[whole.end() :]) if whole else (piece, "")
        if piece:
            self.place = self.place[0] + self.place[1].endswith("\n"), piece
        self.characters += len(piece)
        if self.characters > MAX_CHARACTERS + size:
            raise self.fail(TOO_LONG)
        return _ESCAPE.sub(self._mask, piece)

    def _mask(self, escape: re.Match[str]) -> str:
        self.has_halves |= bool(escape["half"])
        return _MASK + escape["half"].lower() if escape["half"] else escape[0]

    def tokens(self) -> Iterator[tuple[int, Any]]:
        """The parser's tokens, less the commas, which people also leave between records and after the last."""
        depth = 0
        for kind, token in default_tokenizer(self, buffering=1 << 16, correct_cursor=False):
            if kind == TokenType.OPERATOR:
                if token == ",":
                    self.values += 1
                    if self.values > MAX_VALUES:
                        raise self.fail(TOO_MANY)
                    continue
                if (depth := depth + (token in "[{") - (token in "]}")) > MAX_DEPTH:
                    raise self.fail(TOO_DEEP)
            elif self.has_halves and kind == TokenType.STRING:
                token = re.sub(f"{_MASK}(d[89a-f][0-9a-f]{{2}})", lambda half: chr(int(half[1], 16)), token)
            yield kind, token

    def fail(self, problem: str) -> BaseException:
        self.failure = ValueError(f"{self.path}, line {(self.start or self.place)[0]}: {problem}")
        return self.failure
