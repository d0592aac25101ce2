"""JSON and JSON Lines, one record at a time, whichever of the two a file's name promises.

The parser is json-stream's. Unlike yajl it takes the NaN that Python writes, and unlike Arrow it adds no keys.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from json_stream import load_many, to_standard_types
from json_stream.base import StreamingJSONList, StreamingJSONObject
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from hf_moe.data.columns import Columns
from hf_moe.data.records import MAX_CHARACTERS, MAX_DEPTH, TOO_DEEP, TOO_LONG

_STRAY_BOM = re.compile(r"\ufeff(?<![^]}]\ufeff)")  # between the records of files that were joined with `cat`


def read_json(file: TextIO, path: Path, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Yield the items of an array, or values that follow one another, each with the line that it starts on."""
    feed = _Feed(file, path)
    try:
        for value in load_many(feed, tokenizer=_Feed.tokens):
            for item in value if isinstance(value, StreamingJSONList) else [value]:
                yield from _rows(item, feed, columns)
                feed.start = None
    except (ValueError, OSError) as error:
        cause = str(error).partition(" at index")[0].replace("UTF-16 surrogate", "surrogate, half of a character")
        advice = "The file was probably cut short" if "end of file" in cause.lower() else "Mend it"
        start = (feed.start or feed.place)[1].strip()[:40]
        problem = f"the record that starts {start!r} is not valid JSON: {cause}. {advice}."
        raise feed.failure or feed.error(problem) from None


def _rows(value: Any, feed: "_Feed", columns: Columns) -> Iterator[tuple[int, Any]]:
    """`value` itself, or the rows that it wraps, as many exports do. Those of {"data": [...]} are never held."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and bool(columns.found_in(value))

    line, fields = feed.open_record(), {}
    if not isinstance(value, StreamingJSONObject):
        yield line, to_standard_types(value)
        return
    for key, item in value.items():
        if key == "data" and isinstance(item, StreamingJSONList) and not columns.found_in([*fields, key]):
            rows = ((feed.open_record(), to_standard_types(row)) for row in item)
            if (first := next(rows, None)) and is_row(first[1]):
                yield first
                yield from rows
                return
            item = None
        fields[key] = to_standard_types(item)
    lists = [] if is_row(fields) else [rows for rows in fields.values() if isinstance(rows, list)]
    is_wrapper = len(lists) == 1 and lists[0] and is_row(lists[0][0])
    yield from ((line, row) for row in (lists[0] if is_wrapper else [fields]))


class _Feed(io.IOBase):
    """Gives the parser a line at a time, to know where it is, and stops it at a record that is past a limit."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path, self.size = file, path, 0
        self.place = (0, "\n")  # the last line's number, and its text
        self.start: tuple[int, str] | None = None  # the place of the record being read
        self.failure: BaseException | None = None  # which the parser hands on as an OSError

    def open_record(self) -> int:
        self.start, self.size = self.place, 0
        return self.place[0]

    def read(self, size: int) -> str:
        try:
            if piece := _STRAY_BOM.sub(" ", self.file.readline(size)):
                self.place, self.size = (self.place[0] + self.place[1].endswith("\n"), piece), self.size + len(piece)
            if self.size > MAX_CHARACTERS + size:
                raise self.error(TOO_LONG)
        except BaseException as error:
            self.failure = error
            raise
        return piece

    def tokens(self) -> Iterator[tuple[int, Any]]:
        """The parser's tokens, less the commas, which people also leave between records and after the last."""
        depth = 0
        for kind, token in default_tokenizer(self, buffering=1 << 16, correct_cursor=False):
            if kind == TokenType.OPERATOR and (depth := depth + (token in "[{") - (token in "]}")) > MAX_DEPTH:
                self.failure = self.error(TOO_DEEP)
                raise self.failure
            if kind != TokenType.OPERATOR or token != ",":
                yield kind, token

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {(self.start or self.place)[0]}: {problem}")
