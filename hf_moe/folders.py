"""Writing a model's folder all or nothing, and never over another model unasked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STUB_NAME = "modeling_hf_moe"  # the module that a converted model keeps beside its config
WEIGHT_FILES = ("model*.safetensors", "model*.index.json", "pytorch_model*.bin*", "adapter_model.*")
CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates",
)
# What must go with a model that is replaced: left behind, these would load with its successor or describe it wrongly.
_MODEL_FILES = (*CONFIG_FILES, *WEIGHT_FILES, *TOKENIZER_FILES, "trainer_state.json")


def files_matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The entries of `folder` that match any of the glob `patterns`, in the patterns' order."""
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def check_destination(path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Raise unless a model may be written to `path`. Call it before long work, so that a refusal comes first."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, and a model is a folder. Choose another path.")
    if not overwrite and (found := files_matching(path, (*WEIGHT_FILES, *CONFIG_FILES))):
        raise FileExistsError(
            f"{path} already holds a model ({found[0].name}). Choose another folder, or replace that model with "
            "--overwrite (overwrite=True in Python)."
        )


@contextmanager
def model_folder(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder to write a model into. Its files reach `path` only if the block ends without an error.

    Whatever else `path` holds, such as notes, logs and checkpoints, stays there.
    """
    path = Path(path).expanduser().resolve()
    check_destination(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renames work within one file system, and a folder that exists may be a mount point.
    with tempfile.TemporaryDirectory(prefix=f"{path.name}.partial-", dir=path if path.exists() else path.parent) as tmp:
        new, old = Path(tmp, "new"), Path(tmp, "old")
        new.mkdir()
        old.mkdir()
        yield new
        check_destination(path, overwrite)  # Another process may have finished first.
        if path.exists():
            _swap_in(new, path, old)
        else:
            new.rename(path)


def _swap_in(new: Path, path: Path, old: Path) -> None:
    # config.json leaves first and arrives last, so that nothing ever loads a mix of two models.
    arriving = sorted(new.iterdir(), key=lambda file: file.name == "config.json")
    replacing = any(files_matching(path, WEIGHT_FILES))
    leaving = files_matching(path, _MODEL_FILES if replacing else CONFIG_FILES)
    leaving += [path / file.name for file in arriving if os.path.lexists(path / file.name)]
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
