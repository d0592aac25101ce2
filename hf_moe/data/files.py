"""The records in a file, and the files in a folder."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from hf_moe.data.decoding import open_text
from hf_moe.data.json_values import read_json
from hf_moe.data.records import Columns, Document, Record, compose
from hf_moe.data.tables import read_table

logger = logging.getLogger(__name__)

FORMATS = {
    ".txt": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
}
_PASSAGE = 4000  # characters
_UP_TO_A_CUT = [re.compile(pattern, re.DOTALL) for pattern in (r".*\w(?= \w)", r".*\n(?=\S)", r".*(?=.)")]
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def read_file(path: Path, columns: Columns, encoding: str | None = None) -> Iterator[Record | None]:
    """Yield the file's records, and None for each empty row. A file with an unknown extension is plain text."""
    format_ = _format(path) or "text"
    if format_ == "parquet":
        for number, row in enumerate(_parquet_rows(path), start=1):
            yield columns.read(row, f"{path}, row {number}")
        return
    remedy = "Save it as UTF-8, or name its encoding with dataset_encoding, such as cp1252."
    with open_text(path, encoding, remedy) as file:
        if format_ == "text":
            if ("text",) not in columns.layouts:
                logger.warning(f"{path} is read as plain text, by its extension, so the named columns do not apply.")
            yield from _passages(file)
            return
        rows = read_table(file, path, columns) if format_ == "table" else _unwrapped(read_json(file, path), columns)
        for line, row in rows:
            yield columns.read(row, f"{path}, line {line}")


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """The data files below `folder`. All are "train", unless some are named so: then the names decide."""
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    names = [name for name in names if not _is_clutter(name)]
    readable = [name for name in names if _format(name)]
    if not readable:
        raise ValueError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    if others := [str(name) for name in names if not _format(name)]:
        logger.warning(f"{folder}: left out {len(others)} file(s) of unknown type, such as {others[0]}.")
    named = {name: _split_named_in(name) for name in readable}
    has_splits = "train" in named.values()
    splits: dict[str, list[Path]] = {}
    for name, split in named.items():
        splits.setdefault(split if has_splits and split else "train", []).append(folder / name)
    return splits


def _format(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _is_clutter(name: Path) -> bool:
    hidden = any(part.startswith((".", "__", "~$")) for part in name.parts)
    return hidden or name.stem.lower() in ("readme", "license", "dataset_info", "dataset_infos")


def _split_named_in(name: Path) -> str | None:
    words = set(re.findall("[a-z]+", str(name).lower()))
    return next((split for split, spellings in _SPLIT_WORDS.items() if words & spellings), None)


def _passages(file: TextIO) -> Iterator[Document]:
    """Cut one document between words, where a tokenizer cuts it anyway; failing that, at a line or anywhere."""
    text, starts = "", True
    while block := file.read(_PASSAGE):
        text = (text + block).lstrip() if starts else text + block
        body = text.rstrip()  # never cut off mere white space: it may be the end of the file
        if len(body) > _PASSAGE:
            matches = (pattern.match(body, _PASSAGE // 2) for pattern in _UP_TO_A_CUT)
            cut = next(filter(None, matches)).end()
            yield Document(compose(text[:cut]), starts, ends=False)
            text, starts = text[cut:], False
    if text:
        yield Document(compose(text.rstrip()), starts)


def _unwrapped(values: Iterator[tuple[int, Any]], columns: Columns) -> Iterator[tuple[int, Any]]:
    """Look inside {"data": [...]}, as many exports wrap their rows."""
    for line, value in values:
        is_wrapper = isinstance(value, dict) and not columns.found_in(value)
        lists = [rows for rows in value.values() if isinstance(rows, list)] if is_wrapper else []
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict) and columns.found_in(lists[0][0]):
            yield from ((line, row) for row in lists[0])
        else:
            yield line, value


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        # Without these options Arrow reads whole row groups ahead, however small the batch.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
