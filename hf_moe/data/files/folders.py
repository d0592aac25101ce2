"""Find the data files in a folder, and the split that each belongs to."""

import logging
import re
from pathlib import Path

from hf_moe.data.files import FORMATS, format_of
from hf_moe.data.media import is_picture_file

logger = logging.getLogger(__name__)

_SPLIT_WORDS = {
    split: re.compile(f"({words})(set|data|split)?")
    for split, words in {
        "train": "train|training",
        "validation": "validation|valid|val|dev",
        "test": "test|testing|eval|evaluation|heldout|holdout",
    }.items()
}
_MOST_LISTED = 8


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Return the data files below `folder`, by split.

    All are "train", unless a name has that word in it or is no more than a split's name. Then the names decide.
    """
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    names = [name for name in names if not _is_clutter(name)]
    readable = [name for name in names if format_of(name)]
    if not readable:
        raise ValueError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    if others := [name for name in names if not format_of(name) and not is_picture_file(name.name)]:
        logger.warning(f"{folder}: left out {len(others)} file(s) of unknown type: {_listed(others)}.")

    named = {name: next(filter(None, map(_split_named_in, name.parts)), None) for name in readable}
    tops = {name.parts[0].partition(".")[0] for name in readable}
    is_plain = any(_split_named_in(top) and len(_words(top)) == 1 for top in tops)
    names_decide = "train" in named.values() or (is_plain and None in named.values())
    splits: dict[str, list[Path]] = {}
    for name, split in named.items():
        splits.setdefault(split if names_decide and split else "train", []).append(name)
    if len(splits) > 1:
        places = "; ".join(f"{split} has {_listed(names)}" for split, names in splits.items())
        logger.warning(f"{folder} is split by its files' names: {places}. Only one split is trained on.")
    elif len(readable) > 1 and (doubtful := [name for name in readable if named[name] not in (None, "train")]):
        logger.warning(f"{folder}: no file is named train, so all are one split, {_listed(doubtful)} too.")
    return {split: [folder / name for name in names] for split, names in splits.items()}


def _is_clutter(name: Path) -> bool:
    hidden = any(part.startswith((".", "__", "~$")) for part in name.parts)
    return hidden or name.stem.lower() in ("readme", "license", "dataset_info", "dataset_infos")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _split_named_in(name: str) -> str | None:
    return next((split for split, spelling in _SPLIT_WORDS.items() if any(map(spelling.fullmatch, _words(name)))), None)


def _listed(names: list[Path]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(str, names[:_MOST_LISTED])) + more
