"""JSON and JSON Lines, one record at a time, whichever of the two a file's name promises."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_BLOCK = 1 << 16
# A byte-order mark is left between the records of files that were joined with `cat`.
_GAP = re.compile(r"[\s,\ufeff]*")


def read_json(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the items of an array, or values that follow one another, each with the line that it starts on."""
    decoder = json.JSONDecoder()
    buffer, position, line = "", 0, 1
    in_array = at_end = False

    def advance(to: int) -> None:
        nonlocal position, line
        line += buffer.count("\n", position, to)
        position = to

    while True:
        advance(_GAP.match(buffer, position).end())  # type: ignore[union-attr]
        if buffer.startswith("]" if in_array else "[", position):
            in_array = not in_array
            advance(position + 1)
            continue
        if at_end and position == len(buffer):
            break
        try:
            value, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so more input can mend only an error on the buffer's last line.
            if at_end or "\n" in buffer[error.pos :]:
                record = buffer[position:].partition("\n")[0]
                raise ValueError(
                    f"{path}, line {line}: the record that starts {record[:40]!r} is not valid JSON: "
                    f"{error.msg.removesuffix(' at')} at {buffer[error.pos : error.pos + 20]!r}."
                ) from None
            more = file.read(max(_BLOCK, len(buffer) - position))  # doubling keeps one huge record linear
            buffer, position, at_end = buffer[position:] + more, 0, not more
        except RecursionError:
            raise ValueError(f"{path}, line {line}: the record is nested too deeply to be text.") from None
        else:
            yield line, value
            advance(end)
    if in_array:
        raise ValueError(f"{path} ends before its array does. The file was probably cut short.")
