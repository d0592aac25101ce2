"""Copying a checkpoint without the dropped experts. Nothing is decoded, so whatever stays keeps its bytes."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm
from transformers.utils import CONFIG_NAME

from hf_moe.compat.conversions import Conversion
from hf_moe.prepare.sites import find_moe
from hf_moe.storage.folders import STUB_NAME
from hf_moe.storage.loading import Name, empty_model, find_file, read_config
from hf_moe.storage.rewriting.carrying import carry_files
from hf_moe.storage.rewriting.checkpoint import CheckpointWriter, TensorSpec, write_index
from hf_moe.storage.rewriting.stored_model import StoredModel
from hf_moe.surgery.pruning.counts import count_keys, set_count
from hf_moe.surgery.pruning.shrinking import ExpertAxis, Kept, Shrinkage

_OF_EXPERTS = re.compile(r"(?P<layer>.+)\.experts\.(?:(?P<number>\d+)\.)?(?P<rest>.+)")


class _Origin(NamedTuple):
    """The tensor of the source that a new one is copied from: all of it, or some `entries` along an `axis`."""

    key: str
    axis: int = 0
    entries: list[int] | None = None


_Origins = Iterator[tuple[str, _Origin | None]]
"""Keys of the source, each with what the pruned checkpoint holds under it, or with None if it has no such key."""


class PrunedCheckpoint:
    """The plan of a checkpoint that has only the `kept` experts of the checkpoint `source`."""

    def __init__(self, source: StoredModel, shrinkage: Shrinkage, kept: Kept) -> None:
        self._source, self._shrinkage, self._kept = source, shrinkage, kept
        self._num_experts = find_moe(source.model)[0].num_experts
        self._axes: dict[str, ExpertAxis] = {}  # of the weights that the model loads, as they are stored
        origins: dict[str, _Origin | None] = {key: _Origin(key) for key in source.checkpoint.specs}
        for conversion in source.conversions:
            if axis := shrinkage.axes.get(conversion.names[0]):
                origins.update(self._of_parameter(conversion, axis))
        origins.update(self._of_unknown_weights())
        self._origins = {key: origin for key, origin in origins.items() if origin is not None}
        self._specs = {key: self._spec(origin) for key, origin in self._origins.items()}

    @property
    def nbytes(self) -> int:
        """The size of the tensors."""
        return sum(spec.nbytes for spec in self._specs.values())

    def write(self, name: Name, revision: str | None, folder: Path) -> None:
        """Write the pruned model to the empty `folder`, with the other files of the source, which is called `name`."""
        self._write_config(name, revision, folder)
        checkpoint = self._source.checkpoint
        writer = CheckpointWriter(folder, self._specs, {key: checkpoint.file_name(key) for key in self._specs})
        for key, origin in tqdm(self._origins.items(), desc="Writing", unit=" tensors", leave=False, disable=None):
            if origin == _Origin(key):
                writer.copy(key, checkpoint)
            elif origin.entries is None:
                writer.write(key, checkpoint.read(origin.key))
            elif len(self._specs[key].shape) > 2 and origin.axis == 0:  # a stack, which is read an expert at a time
                for new, old in enumerate(origin.entries):
                    writer.write(key, checkpoint.read(origin.key, slice(old, old + 1)), new)
            else:
                writer.write(key, checkpoint.read(origin.key).index_select(origin.axis, torch.tensor(origin.entries)))
        writer.finish()
        write_index(folder, writer.checkpoint)
        if stub := find_file(name, f"{STUB_NAME}.py", revision):
            shutil.copyfile(stub, folder / f"{STUB_NAME}.py")
        carry_files(name, revision, folder)  # One of these may state the format, which the check needs.
        self._check(StoredModel.open(folder, None, empty_model(read_config(folder))))

    def _of_parameter(self, conversion: Conversion, axis: ExpertAxis) -> _Origins:
        """Plan the weights that hold one of the model's parameters."""
        entries = axis.entries(self._kept)
        if all(len(keys) == self._num_experts + len(axis.others) for keys in conversion.keys.values()):
            for keys in conversion.keys.values():  # Each expert has a key of its own.
                self._axes[keys[0]] = axis
                for number, key in enumerate(keys):
                    yield from self._moved(key, keys[entries[number]] if number < len(entries) else None)
            return
        # The checkpoint may hold the parameter transposed or with more axes, as the smaller one's shape then shows.
        small = self._shrinkage.small
        parameters = [small.get_parameter_or_buffer(name) for name in conversion.names]
        for key, new in zip(conversion.all_keys, conversion.to_checkpoint(parameters, small), strict=True):
            sizes = zip(self._source.weights[key].shape, new.shape, strict=True)
            self._axes[key] = axis._replace(axis=[old != size for old, size in sizes].index(True))
            yield from self._cut(key, self._axes[key])

    def _of_unknown_weights(self) -> _Origins:
        """Plan the weights that Transformers does not load, going by their keys. Most are a prediction layer's.

        That layer never runs here, so it keeps the same numbers as the last layer. It only drafts tokens, which the
        model then verifies.
        """
        source, last_layer = self._source, list(self._kept)[-1]
        layers = {found["layer"]: axis.layer for key, axis in self._axes.items() if (found := _OF_EXPERTS.match(key))}
        by_ending = {
            key.removeprefix(prefix): axis
            for key, axis in self._axes.items()
            for prefix in layers
            if key.startswith(f"{prefix}.")
        }
        layers = {found["layer"]: last_layer for found in map(_OF_EXPERTS.match, source.unknown) if found} | layers
        for key in source.unknown:
            if (prefix := next((each for each in layers if key.startswith(f"{each}.")), None)) is None:
                continue
            found, kept = _OF_EXPERTS.match(key), self._kept[layers[prefix]]
            if found and found["number"]:
                old = kept[number] if (number := int(found["number"])) < len(kept) else None
                yield from self._moved(key, None if old is None else f"{prefix}.experts.{old}.{found['rest']}")
            elif found and source.weights[key].shape[:1] == (self._num_experts,):
                yield from self._cut(key, ExpertAxis(layers[prefix], 0, range(0)))
            elif axis := by_ending.get(key.removeprefix(prefix)):
                yield from self._cut(key, axis._replace(layer=layers[prefix]))

    def _moved(self, key: str, old_key: str | None) -> _Origins:
        """Put the weight `old_key`, with any scales, under `key`. With None, leave `key` out."""
        parts = self._parts(key)
        if old_key is None:
            return ((part, None) for part in parts)
        if old_key not in self._source.weights or len(self._parts(old_key)) != len(parts):
            raise ValueError(f"The checkpoint does not store {old_key} as it does {key}. Prune its 16-bit source.")
        return zip(parts, map(_Origin, self._parts(old_key)), strict=True)

    def _cut(self, key: str, axis: ExpertAxis) -> _Origins:
        """Keep only some entries of the weight `key`, and of any scales."""
        shape, encoding = self._source.weights[key]
        shares_scales = encoding.format is not None and (len(shape) < 3 or axis.axis != 0)
        if shares_scales or shape[axis.axis] != self._num_experts + len(axis.others):
            raise ValueError(f"The checkpoint's {key} cannot be cut between experts. Prune its 16-bit source.")
        return ((part, _Origin(part, axis.axis, axis.entries(self._kept))) for part in self._parts(key))

    def _parts(self, key: str) -> list[str]:
        shape, encoding = self._source.weights[key]
        return list(encoding.specs(key, shape))

    def _spec(self, origin: _Origin) -> TensorSpec:
        dtype, shape = self._source.checkpoint.specs[origin.key]
        if origin.entries is not None:
            shape = (*shape[: origin.axis], len(origin.entries), *shape[origin.axis + 1 :])
        return TensorSpec(dtype, shape)

    def _write_config(self, name: Name, revision: str | None, folder: Path) -> None:
        """Edit config.json as JSON, so that every other setting stays as it was published."""
        settings = json.loads(Path(str(find_file(name, CONFIG_NAME, revision))).read_bytes())
        text = settings.get("text_config") or settings
        if "moe" not in settings and not count_keys(text):  # The file relies on the default.
            text |= dict.fromkeys(count_keys(vars(self._source.model.config.get_text_config())), self._num_experts)
        for each in (settings, text):
            set_count(each, self._shrinkage.count)
        (folder / CONFIG_NAME).write_text(json.dumps(settings, indent=2) + "\n")

    def _check(self, written: StoredModel) -> None:
        """Read each pruned parameter as Transformers would, and compare it with the source's.

        Of a stack of experts, the first and the last are read.
        """
        source = self._source
        for name, axis in self._shrinkage.axes.items():
            if not source.stores(name):
                continue
            entries = axis.entries(self._kept)
            if name in source.stacks:
                pairs = [(written.read(name, new), source.read(name, entries[new])) for new in (0, len(entries) - 1)]
            else:
                pairs = [(written.read(name), source.read(name).index_select(axis.axis, torch.tensor(entries)))]
            if not all(torch.equal(*pair) for pair in pairs):
                raise RuntimeError(f"{name} does not read back as it was meant to be written, so nothing was kept.")
