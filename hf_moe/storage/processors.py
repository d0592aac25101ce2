"""Opening the processor by which a vision-language model reads pictures, and saving its files beside an adapter."""

import copy
import os
import shutil
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from hf_moe.compat.processors import processor_for_pictures
from hf_moe.storage.adapters import is_adapter
from hf_moe.storage.bases import find_base
from hf_moe.storage.loading import find_file
from hf_moe.storage.origins import find_origin
from hf_moe.storage.released_adapters import SavedRun
from hf_moe.storage.rewriting.carrying import share_chat_template

_IMAGE_FILES = ("processor_config.json", "preprocessor_config.json")
_PROCESSOR_FILES = (*_IMAGE_FILES, "video_preprocessor_config.json")


def has_vision_tower(config: PreTrainedConfig) -> bool:
    """Return whether the model with this `config` reads pictures."""
    return getattr(config, "vision_config", None) is not None


def load_processor(
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    name: str,
    revision: str | None = None,
    base: str | None = None,
) -> ProcessorMixin:
    """Return the processor of a model. A ValueError completes the sentence "There is a picture, but ...".

    Args:
        config: The config of the model as it is loaded, which for a text-only class has no vision tower.
        tokenizer: The model's tokenizer. The processor gets a copy, since some add tokens to theirs.
        name: The model or the adapter: a folder or a Hub id. If it has no processor, that of its base is taken.
        revision: Its branch, tag or commit on the Hub.
        base: Where an adapter's base is now, if it has moved.
    """
    if not has_vision_tower(config):
        raise ValueError(f"{name} reads only text. Remove the picture, or choose a vision-language model.")
    if not _has_processor(name, revision) and is_adapter(name, revision):
        found = find_base(name, revision, base)
        name, revision = found.name_or_path, found.revision
    if not _has_processor(name, revision):
        with suppress(LookupError):  # A run's checkpoint holds only the tokenizer.
            name, revision = find_origin(name, revision)
    if not _has_processor(name, revision):
        raise ValueError(f"{name} has no processor. Copy {' or '.join(_IMAGE_FILES)} to it from the published model.")
    try:
        processor = processor_for_pictures(os.path.expanduser(name), revision, config, copy.deepcopy(tokenizer))
    except Exception as error:  # processors raise whatever their constructors do
        if isinstance(error, ImportError) and "torchvision" in f"{error} {error.__cause__}".lower():
            raise ValueError(
                f"the processor of {name} needs torchvision. Install it, or upgrade Transformers."
            ) from error
        cause = " ".join(repr(error).split())
        raise ValueError(f"the processor of {name} cannot be opened: {cause:.300}.") from error
    if getattr(processor, "image_token", None) is None:
        raise ValueError(f"{type(processor).__name__} names no token for pictures. Train this model with TRL.")
    return processor


def trained_image_pixels(name: str) -> int | None:
    """Return the `max_image_pixels` of the run that wrote the folder `name`, if that is known and it had one."""
    folder = Path(name).expanduser()
    run = SavedRun.of(folder) if folder.is_dir() else None
    return None if run is None else run.settings.get("max_image_pixels")


def copy_processor(name: str, revision: str | None, folder: Path) -> None:
    """Copy the settings of the processor of the model `name` to `folder`, which holds a tokenizer."""
    for file in _PROCESSOR_FILES:
        if source := find_file(name, file, revision):
            shutil.copyfile(source, folder / file)
    share_chat_template(folder)


def _has_processor(name: str, revision: str | None) -> bool:
    return any(find_file(name, file, revision) for file in _IMAGE_FILES)
