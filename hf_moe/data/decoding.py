"""Open a text file however it was saved."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF": "a PDF",
    b"{\\rt": "a Rich Text document",
}


@contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> Iterator[TextIO]:
    """Open `path`, gzipped or not, with every line end read as "\\n".

    A byte-order mark decides the encoding; without one it is `encoding`, else UTF-8 or unmarked UTF-16. Legacy code
    pages are never guessed, since any bytes are valid in most of them: the error ends with `remedy`.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            head = raw.read(4)
        if head in _NOT_TEXT:
            raise ValueError(f"{path} is {_NOT_TEXT[head]}, not text. Unpack it, or export it as text or CSV.")
        if encoding is None or head.startswith(_BOMS):
            encoding = json.detect_encoding(head)
        with opener(path, "rt", encoding=encoding) as file:
            yield file  # type: ignore[misc]
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - 20, 0) : error.end + 10]
        raise ValueError(f"{path} is not {error.encoding} text, near {nearby!r}. {remedy}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Compress or download it again.") from None
