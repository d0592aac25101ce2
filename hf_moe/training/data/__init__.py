"""A user's data, from files, folders or the Hub to batches. Nothing here holds a whole data set in memory."""

from collections.abc import Iterator

from hf_moe.training.data.records import Columns
from hf_moe.training.data.sources import open_splits


def read_texts(name: str, field: str | None = None) -> Iterator[str]:
    """The texts of a file, a folder or a Hub data set, of its training split if it has several.

    A plain-text file comes in passages of a few thousand characters.
    """
    splits = open_splits(name, Columns(text=field), streaming=True)
    return (record.text for record in splits.get("train", next(iter(splits.values()))))
