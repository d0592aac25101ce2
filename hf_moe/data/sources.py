"""Where records come from: files, folders and the Hub."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from hf_moe.data.files import FORMATS, files_by_split, read_file
from hf_moe.data.records import Columns, Record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """One split of a data set, which can be read any number of times."""

    name: str
    content: list[Path] | datasets.Dataset | datasets.IterableDataset
    columns: Columns
    encoding: str | None = None

    def __iter__(self) -> Iterator[Record]:
        empty = total = 0
        for record in self._rows():
            total += 1
            if record is None:
                empty += 1
            else:
                yield record
        if empty == total:
            raise ValueError(f"{self.name} has no text to learn: it is empty, or none of its rows has an answer.")
        if empty:
            logger.warning(f"{self.name}: left out {empty:,} of {total:,} rows, which have no text or no answer.")

    @property
    def version(self) -> Any:
        """A value that changes when the records do."""
        if isinstance(self.content, list):
            content = [(str(path.resolve()), path.stat().st_size, path.stat().st_ctime_ns) for path in self.content]
        else:
            content = self.content._fingerprint
        return content, repr(self.columns), self.encoding

    def _rows(self) -> Iterable[Record | None]:
        if isinstance(self.content, list):
            return (row for path in self.content for row in read_file(path, self.columns, self.encoding))
        return (self.columns.read(row, f"{self.name}, row {number}") for number, row in enumerate(self.content, 1))


def open_splits(
    name: str, columns: Columns, *, config: str | None = None, encoding: str | None = None, streaming: bool = False
) -> dict[str, Source]:
    """The splits of a file, a folder or a Hub data set. A single file is the split "train"."""
    path = Path(name).expanduser()
    contents: Any
    if not path.exists():
        contents = _from_hub(name, config, streaming)
    elif config is not None:
        raise ValueError(f"dataset_config={config!r} picks a part of a Hub data set, but {name} is local. Remove it.")
    elif path.is_file():
        contents = {"train": [path]}
    elif (path / "dataset_dict.json").exists():
        contents = datasets.load_from_disk(path)
    elif (path / "state.json").exists() and (path / "dataset_info.json").exists():
        contents = {"train": datasets.load_from_disk(path)}
    elif path.is_dir():
        contents = files_by_split(path)
    else:
        raise ValueError(f"{name} is a pipe or a device, but the data is read more than once. Save it to a file.")
    return {
        split: Source(name if len(contents) == 1 else f"{name} ({split})", content, columns, encoding)
        for split, content in contents.items()
    }


def read_texts(name: str, field: str | None = None) -> Iterator[str]:
    """The texts of a file, a folder or a Hub data set, of its training split if it has several.

    A plain-text file comes in passages of a few thousand characters.
    """
    splits = open_splits(name, Columns(text=field), streaming=True)
    return (record.text for record in splits.get("train", next(iter(splits.values()))))


def pick_split(splits: dict[str, Source], name: str, setting: str) -> Source:
    """The split `name`, which the recipe key `setting` asked for."""
    if name not in splits:
        raise ValueError(f"the data has no split {name!r}. Set {setting} to one of {', '.join(splits)}.")
    return splits[name]


def _from_hub(name: str, config: str | None, streaming: bool) -> Any:
    path = Path(name).expanduser()
    neighbours = [str(other) for other in path.parent.glob("*")]
    guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(str(path), neighbours, 1, 0.8))
    if path.suffix.lower() in (*FORMATS, ".gz") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"there is no file or folder {name}.{guess}")
    try:
        return datasets.load_dataset(name, config, streaming=streaming)
    except Exception as error:  # the HTTP client's errors have no common base with the others
        raise OSError(f"{name} is no local file or folder, and the Hub did not give it: {error}{guess}") from error
