"""Writing a model's folder so that it appears complete or not at all, and never replaces another model unasked."""

import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

STUB_NAME = "modeling_hf_moe"  # the module that a converted or a quantized model keeps beside its config
WEIGHT_FILES = ("model*.safetensors", "model*.index.json", "pytorch_model*.bin*", "adapter_model.*")
CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates",
)
# These are removed with a model that is replaced. Left behind, they would load with its successor or misdescribe it.
_MODEL_FILES = (*CONFIG_FILES, *WEIGHT_FILES, *TOKENIZER_FILES, "trainer_state.json", "hf_quant_config.json")
PARTIAL = ".partial-"  # This is in the name of every file or folder that is still being written.
# The messages of a full disk. safetensors, tokenizers and torch.save raise errors of their own for it, with no errno.
_DISK_FULL = re.compile(
    "|".join([*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "file write failed", "unexpected pos"])
)


def files_matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the entries of `folder` that match any of the glob `patterns`, in the patterns' order."""
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error`, or one that led to it, says that the disk or the quota is full."""
    return error is not None and (bool(_DISK_FULL.search(str(error))) or is_disk_full(error.__context__))


def check_inputs_survive(doomed: Iterable[Path], inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Raise if removing the files and folders in `doomed` would take any of `inputs`, or a part of one, with it.

    A folder among the `inputs` loses a part if one of its own files goes, or what one of them links to.
    """
    entries = {path.parent.resolve() / path.name for path in doomed}
    for name in filter(None, inputs):
        path = Path(name).expanduser()
        parts = [path, *(part for part in path.iterdir() if part.is_file())] if path.is_dir() else [path]
        places = {place for part in parts for place in (part.resolve(), part.parent.resolve() / part.name)}
        if any(entries & {place, *place.parents} for place in places):
            raise ValueError(
                f"{name} is an input of this command, which would delete or replace it. Write to another folder, or "
                "copy the input elsewhere first."
            )


def check_destination(
    path: str | os.PathLike[str], overwrite: bool = False, inputs: Iterable[str | os.PathLike[str] | None] = ()
) -> None:
    """Raise unless a model may be written to `path`. Call it before long work, so that a refusal comes first.

    Args:
        path: The model's folder.
        overwrite: Whether a model that is there may be replaced.
        inputs: The files and folders that the new model is made from, which it may never replace.
    """
    path = Path(path).expanduser()
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and a model is a folder. Choose another path.")
    if not overwrite and (found := files_matching(path, (*WEIGHT_FILES, *CONFIG_FILES))):
        raise FileExistsError(
            f"{path} already holds a model ({found[0].name}). Choose another folder, or replace that model with "
            "--overwrite (overwrite=True in Python)."
        )
    check_inputs_survive(_replaced(path), inputs)


def write_text(path: Path, text: str) -> None:
    """Write `text` to the file `path`. If that fails, the file stays as it was."""
    partial = path.with_name(f"{path.name}{PARTIAL}text")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def model_folder(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder to write a model into. Its files reach `path` only if the block ends without an error.

    Whatever else `path` holds, such as notes, logs and checkpoints, stays there.
    """
    path = Path(path).expanduser().resolve()
    check_destination(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renames work within one file system, and a folder that exists may be a mount point.
    with tempfile.TemporaryDirectory(prefix=f"{path.name}{PARTIAL}", dir=path if path.exists() else path.parent) as tmp:
        new, old = Path(tmp, "new"), Path(tmp, "old")
        new.mkdir()
        old.mkdir()
        try:
            yield new
        except Exception as error:
            if not is_disk_full(error):
                raise
            raise OSError(f"No space is left for {path}, so no model was saved. Free some, and try again.") from error
        check_destination(path, overwrite)  # Another process may have finished first.
        if path.exists():
            _swap_in(new, path, old)
        else:
            new.rename(path)


def _replaced(path: Path) -> list[Path]:
    """List the files that a new model in `path` replaces. A tokenizer that lies there without weights stays."""
    return files_matching(path, _MODEL_FILES if files_matching(path, WEIGHT_FILES) else CONFIG_FILES)


def _swap_in(new: Path, path: Path, old: Path) -> None:
    """Move the model in `path` to `old` and that in `new` to `path`, and undo both if a move fails."""
    # The configs leave first and arrive last, so that nothing ever loads a mix of two models.
    arriving = sorted(new.iterdir(), key=lambda file: file.name in ("config.json", "adapter_config.json"))
    leaving = _replaced(path) + [path / file.name for file in arriving if os.path.lexists(path / file.name)]
    moves = [(file, old / file.name) for file in dict.fromkeys(leaving)]
    moves += [(file, path / file.name) for file in arriving]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
