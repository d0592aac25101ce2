"""Open the sources of records: files, folders and data sets on the Hub."""

import dataclasses
import difflib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from transformers import PreTrainedTokenizerBase

from hf_moe.compat.datasets import fingerprint_of
from hf_moe.data.chats.template import ChatTemplate
from hf_moe.data.columns import Columns
from hf_moe.data.decoding import COMPRESSIONS
from hf_moe.data.files import FORMATS, read_file
from hf_moe.data.files.arrow import BATCH, read_batches
from hf_moe.data.files.folders import files_by_split
from hf_moe.data.pictures.opening import open_pictures
from hf_moe.data.records import PASSAGE, AnyRecord, Chat, Document, LeftOut, passages, pictures_in, texts_in
from hf_moe.data.tokens import opening_ids

logger = logging.getLogger(__name__)

_LONGEST_UNCUT = 100_000  # characters of a document


class UnexpectedPicture(ValueError):
    """A source that was read as text alone has a picture, in the row that `where` names."""

    def __init__(self, where: str, obstacle: str) -> None:
        super().__init__(where, obstacle)
        self.where, self.obstacle = where, obstacle

    def __str__(self) -> str:
        return f"{self.where}: the row has a picture, but {self.obstacle}"


@dataclass(frozen=True)
class Source:
    """One split of a data set, which can be read any number of times.

    Attributes:
        name: What messages call it.
        content: Its files, or its rows.
        columns: Makes a record of each row.
        encoding: That of files which are not Unicode.
        folder: Where `datasets` has saved its rows, if it is not read from files and not from the Hub.
        reads_pictures: Whether its pictures are opened. If not, the first one raises `UnexpectedPicture`.
        picture_obstacle: What that error gives as its cause.
        fetches_pictures: Whether those at a URL are fetched.
    """

    name: str
    content: list[Path] | datasets.Dataset | datasets.IterableDataset
    columns: Columns
    encoding: str | None = None
    folder: Path | None = None
    reads_pictures: bool = False
    picture_obstacle: str = "only text is read here. Remove the picture, or its row."
    fetches_pictures: bool = False

    def __iter__(self) -> Iterator[AnyRecord]:
        left_out: Counter[str] = Counter()
        total = 0
        try:
            for record in self._rows():
                total += 1
                if isinstance(record, LeftOut):
                    left_out[record.reason] += 1
                elif isinstance(record, Document) and len(text := record.text) > _LONGEST_UNCUT:
                    yield from passages(text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE))
                else:
                    yield record
        finally:  # a stream may be left long before its end
            for reason, count in left_out.items():
                logger.warning(f"{self.name}: left out {count:,} of {total:,} rows, which {reason}.")
        if left_out.total() == total:
            raise ValueError(f"{self.name} has no text to learn: it is empty, or none of its rows has an answer.")

    def with_pictures(self, fetches: bool) -> "Source":
        """Return this source with its pictures, ready to give each of its warnings again."""
        columns = dataclasses.replace(self.columns)
        return dataclasses.replace(self, columns=columns, reads_pictures=True, fetches_pictures=fetches)

    @property
    def version(self) -> Any:
        """A value that changes when the records do, though not with the files of their pictures."""
        settings = repr(self.columns), self.encoding, self.reads_pictures, self.fetches_pictures
        if not isinstance(self.content, list):
            return fingerprint_of(self.content), str(self.folder), settings
        # A link's pictures lie beside the link, so both of its paths count.
        paths = [(str(path.absolute()), str(path.resolve())) for path in self.content]
        return paths, [(path.stat().st_size, path.stat().st_ctime_ns) for path in self.content], settings

    @property
    def size(self) -> int | None:
        """The bytes in its files, if it is read from files."""
        return sum(path.stat().st_size for path in self.content) if isinstance(self.content, list) else None

    def _rows(self) -> Iterator[AnyRecord | LeftOut]:
        if isinstance(self.content, list):
            for path in self.content:
                yield from self._with_pictures_opened(read_file(path, self.columns, self.encoding), path.parent)
            return
        rows = read_batches(self.content.with_format("arrow").iter(BATCH))
        records = (self.columns.read(row, f"{self.name}, row {number}") for number, row in enumerate(rows, 1))
        yield from self._with_pictures_opened(records, self.folder)

    def _with_pictures_opened(
        self, records: Iterable[AnyRecord | LeftOut], folder: Path | None
    ) -> Iterator[AnyRecord | LeftOut]:
        if self.reads_pictures:
            return open_pictures(records, folder, self.fetches_pictures)
        return map(self._text_alone, records)

    def _text_alone(self, record: AnyRecord | LeftOut) -> AnyRecord | LeftOut:
        for text in [] if isinstance(record, LeftOut) else texts_in(record):
            if isinstance(text, Chat) and pictures_in(text):
                raise UnexpectedPicture(text.where, self.picture_obstacle)
        return record


def open_splits(
    name: str, columns: Columns, *, config: str | None = None, encoding: str | None = None, streaming: bool = False
) -> dict[str, Source]:
    """Return the splits of a file, a folder or a Hub data set. A single file is the split "train"."""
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
    folder = path.absolute() if path.is_dir() else None
    return {
        split: Source(name if len(contents) == 1 else f"{name} ({split})", content, columns, encoding, folder)
        for split, content in contents.items()
    }


def read_texts(name: str, field: str | None = None, tokenizer: PreTrainedTokenizerBase | None = None) -> Iterator[str]:
    """Yield the texts of a data set, of its training split if it has several. A long document comes in passages.

    Args:
        name: A file, a folder or a Hub id.
        field: The column of text, where that is not clear.
        tokenizer: Its template renders chats. Without one, their turns are joined by line breaks.
    """
    splits = open_splits(name, Columns(text=field), streaming=True)
    records = (text for record in splits.get("train", next(iter(splits.values()))) for text in texts_in(record))
    if tokenizer is None:
        return (record.text for record in records)
    # Whoever tokenizes a text adds this token, and a template has written it already.
    bos = tokenizer.decode(opening_ids(tokenizer), clean_up_tokenization_spaces=False)
    template = ChatTemplate(tokenizer)
    return (template.text(record).removeprefix(bos) if isinstance(record, Chat) else record.text for record in records)


def pick_split(splits: dict[str, Source], name: str, setting: str) -> Source:
    """Return the split `name`, which the recipe key `setting` asked for."""
    if name not in splits:
        raise ValueError(f"the data has no split {name!r}. Set {setting} to one of {', '.join(splits)}.")
    return splits[name]


def _from_hub(name: str, config: str | None, streaming: bool) -> Any:
    path = Path(name).expanduser()
    neighbours = [str(other) for other in path.parent.glob("*")]
    guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(str(path), neighbours, 1, 0.8))
    if path.suffix.lower() in (*FORMATS, *COMPRESSIONS) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"there is no file or folder {name}.{guess}")
    try:
        return datasets.load_dataset(name, config, streaming=streaming)
    except Exception as error:  # the HTTP client's errors have no common base with the others
        raise OSError(f"{name} is no local file or folder, and the Hub did not give it: {error}{guess}") from error
