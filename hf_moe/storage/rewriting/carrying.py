"""Carrying over from a base model what a new one would otherwise lose: unknown tensors, and the files beside them."""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.utils import CONFIG_NAME

from hf_moe.compat.conversions import find_conversions
from hf_moe.storage.folders import PARTIAL, STUB_NAME, TOKENIZER_FILES, files_matching
from hf_moe.storage.loading import Name, empty_model, find_file, read_config
from hf_moe.storage.rewriting.checkpoint import Checkpoint, CheckpointWriter, shard_name, write_index

logger = logging.getLogger(__name__)

# Weights in any form, which would be the old ones, and what describes the base or its training and not the new model.
_NOT_CARRIED = (
    *("model.safetensors*", "model.*.safetensors*", "model*-of-*", "consolidated*", "adapter_*", "*.index.json"),
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx*", "*.ot", "*.tflite", "*.nemo"),
    *("README.md", "expert_load.png", "resolved_recipe.yaml", "*.jsonl", "*.log", "*.lock", "*.html", "events.out.*"),
    *("trainer_state.json", "run.json", "*_results.json", f"{STUB_NAME}.py", ".*", f"*{PARTIAL}*"),
)
# Subfolders hold checkpoints, logs and other formats of the weights. Only code and templates are taken from them.
_CARRIED_FROM_SUBFOLDERS = ("*.py", "additional_chat_templates/*")
# A new tokenizer replaces the base's files, but for its vocabulary in the forms that other runtimes read.
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
# A processor prefers the template in these files to chat_template.jinja.
_TEMPLATE_HOLDERS = ("chat_template.json", "processor_config.json")


def carry_over(base: Name, revision: str | None, folder: Path) -> None:
    """Complete the model that is saved in `folder` with what its `base` has and Transformers does not save.

    Those are the tensors that Transformers does not load, such as a prediction layer's, and the files that it does not
    write, such as a processor's settings and remote code. Nothing that `folder` holds is replaced.
    """
    _carry_tensors(base, revision, folder)
    carry_files(base, revision, folder)


def carry_files(base: Name, revision: str | None, folder: Path, outdated: Collection[str] = ()) -> None:
    """Copy to `folder` the files of the model `base` that it lacks, but for weights, cards, logs and the `outdated`."""
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    source = _local_files(base, revision)
    replaced = files_matching(source, TOKENIZER_FILES) if has_tokenizer else []
    replaced = [path for path in replaced if path.name not in (*_VOCABULARY_FILES, *_TEMPLATE_HOLDERS)]
    for path in _carried_files(source):
        target = folder / path.relative_to(source)
        if not target.exists() and path.name not in outdated and not {path, path.parent} & {*replaced}:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    share_chat_template(folder)


def share_chat_template(folder: Path) -> None:
    """Give the processor in `folder` the chat template of the tokenizer there, if it has one of its own."""
    if (template := folder / "chat_template.jinja").exists():
        for holder in files_matching(folder, _TEMPLATE_HOLDERS):
            _set_template(holder, template.read_text(encoding="utf-8"))


def unknown_tensors(base: Name, revision: str | None, checkpoint: Checkpoint) -> list[str]:
    """Return the keys in the `checkpoint` of the plain model `base` that its own class does not load."""
    model = empty_model(read_config(base, revision))
    conversions = find_conversions(model, {key: spec.shape for key, spec in checkpoint.specs.items()})
    known = {key for conversion in conversions for key in conversion.all_keys}
    return [key for key in checkpoint.specs if key not in known]


def _carry_tensors(base: Name, revision: str | None, folder: Path) -> None:
    source, saved = Checkpoint.open(base, revision), Checkpoint.open(folder)
    if not (missing := [key for key in unknown_tensors(base, revision, source) if key not in saved.specs]):
        return
    # They get one more shard, so the others are renamed and never written again.
    shards = list(dict.fromkeys(saved.files.values()))
    names = [shard_name(number, len(shards) + 1) for number in range(1, len(shards) + 2)]
    writer = CheckpointWriter(folder, {key: source.specs[key] for key in missing}, dict.fromkeys(missing, names[-1]))
    for key in missing:
        writer.copy(key, source)
    writer.finish()
    for shard, name in zip(shards, names, strict=False):
        shard.rename(folder / name)
    write_index(folder, Checkpoint(folder / name for name in names))


def _local_files(name: Name, revision: str | None) -> Path:
    """Return the folder `name`, or the one in the cache that the small files of this Hub model are fetched to."""
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    try:
        return Path(snapshot_download(path, revision=revision, ignore_patterns=[*_NOT_CARRIED, "*/*.safetensors"]))
    except LocalEntryNotFoundError:  # A run that has finished must not lose its model for want of a licence file.
        logger.warning(f"The Hub cannot be reached, so the new model gets only the files of {name} that are cached.")
        return Path(str(find_file(name, CONFIG_NAME, revision))).parent


def _carried_files(source: Path) -> Iterator[Path]:
    index = source / "model.safetensors.index.json"
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
    for path in sorted(source.iterdir()):
        if path.name in shards or any(fnmatch(path.name, pattern) for pattern in _NOT_CARRIED):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / CONFIG_NAME).exists():  # which would make it another model's folder
            inside = (file for file in sorted(path.iterdir()) if file.is_file())
            yield from (file for file in inside if any(map(file.match, _CARRIED_FROM_SUBFOLDERS)))


def _set_template(holder: Path, template: str) -> None:
    settings = json.loads(holder.read_bytes())
    if settings.get("chat_template", template) != template:
        holder.write_text(json.dumps(settings | {"chat_template": template}, indent=2) + "\n")
