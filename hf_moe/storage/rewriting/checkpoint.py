"""Reading and writing a checkpoint's tensors, or some rows of one, without ever holding a file in memory.

The safetensors library writes a file only from tensors that all exist at once, and reads a slice either through a
memory map, which stays resident, or by reading the whole tensor. So the format is handled here: eight bytes that give
the length of a JSON header, that header, and the tensors' bytes.
"""

import json
import shutil
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from hf_moe.prepare.quantization.headers import DTYPES, TensorSpec
from hf_moe.storage.loading import Name, find_file

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COPY_BYTES = 2**26  # A tensor is copied in pieces of about this size.
_SHARD_BYTES = 5 * 10**9


class Checkpoint:
    """The tensors in a model's weight files. Each is read from disk when it is asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.specs: dict[str, TensorSpec] = {}
        self.files: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        self._pickled: dict[str, Tensor] = {}
        for file in files:
            specs = self._read_header(file) if file.suffix == ".safetensors" else self._unpickle(file)
            self.specs |= specs
            self.files |= dict.fromkeys(specs, file)

    @classmethod
    def open(cls, name: Name, revision: str | None = None) -> "Checkpoint":
        """Open the files that `from_pretrained` would read for a folder or a Hub id, and download them if need be."""
        for candidate in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME):
            if found := find_file(name, candidate, revision):
                return cls(_shards(name, revision, Path(found)) if candidate.endswith(".json") else [Path(found)])
        raise FileNotFoundError(f"{name} has no weights. Name the folder with config.json and {SAFE_WEIGHTS_NAME}.")

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """Return the tensor `key`, or some consecutive `rows` along its first axis."""
        if key in self._pickled:
            return self._pickled[key][rows or ...].clone(memory_format=torch.contiguous_format)
        spec, offset = self.specs[key], self._offsets[key]
        if rows is not None:
            wanted = range(spec.shape[0])[rows]
            spec, offset = (
                TensorSpec(spec.dtype, (len(wanted), *spec.shape[1:])),
                offset + wanted.start * spec.row_bytes,
            )
        tensor = torch.empty(spec.shape, dtype=spec.dtype)
        with self.files[key].open("rb") as file:
            file.seek(offset)
            if file.readinto(_bytes_of(tensor)) != spec.nbytes:
                raise OSError(f"{self.files[key]} was cut short while it was being read. Try again.")
        return tensor

    def file_name(self, key: str) -> str:
        """Return the name of the file that holds `key`, as it is called when it is written as safetensors."""
        return self.files[key].with_suffix(".safetensors").name.removeprefix("pytorch_")

    def _read_header(self, path: Path) -> dict[str, TensorSpec]:
        specs, size = {}, path.stat().st_size
        try:
            with path.open("rb") as file:
                start = 8 + int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(start, size) - 8))
            header.pop("__metadata__", None)
            for key, entry in header.items():
                begin, end = entry["data_offsets"]
                specs[key], self._offsets[key] = (
                    TensorSpec(DTYPES[entry["dtype"]], tuple(entry["shape"])),
                    start + begin,
                )
                if end - begin != specs[key].nbytes or start + end > size:
                    raise ValueError(f"{key} is incomplete")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise OSError(f"The weights in {path} are damaged ({error}). Save or download them again.") from error
        return specs

    def _unpickle(self, path: Path) -> dict[str, TensorSpec]:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        self._pickled |= tensors
        return {key: TensorSpec.of(tensor) for key, tensor in tensors.items()}


class CheckpointWriter:
    """Lays out a checkpoint's files first, so that tensors and parts of them can then be written in any order."""

    def __init__(self, folder: Path, specs: Mapping[str, TensorSpec], files: Mapping[str, str]) -> None:
        """Create the files in `folder`. `files` gives the name of the file for each key of `specs`."""
        size, free = sum(spec.nbytes for spec in specs.values()), shutil.disk_usage(folder).free
        if size > free:
            raise OSError(f"The model takes {size / 1e9:.1f} GB, but the disk has room for {free / 1e9:.1f} GB.")
        by_file: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
        for key, spec in specs.items():
            by_file[files[key]][key] = spec
        for name, contents in by_file.items():
            _lay_out(folder / name, contents)
        self.checkpoint = Checkpoint(folder / name for name in by_file)
        """Reads back what has been written so far."""
        self._written: Counter[str] = Counter()

    def write(self, key: str, tensor: Tensor, first_row: int | None = None) -> None:
        """Write the tensor `key`, or its rows from `first_row` on."""
        spec = self.checkpoint.specs[key]
        shape = spec.shape if first_row is None else (min(len(tensor), spec.shape[0] - first_row), *spec.shape[1:])
        if TensorSpec.of(tensor) != (spec.dtype, shape):
            raise ValueError(f"{key} came out as {TensorSpec.of(tensor)}, but the checkpoint has a place for {spec}.")
        with self.checkpoint.files[key].open("r+b") as file:
            file.seek(self.checkpoint._offsets[key] + (first_row or 0) * spec.row_bytes)
            file.write(_bytes_of(tensor.detach().contiguous()))
        self._written[key] += tensor.nbytes

    def copy(self, key: str, source: Checkpoint) -> None:
        """Write the tensor `key` of `source`, bit for bit."""
        if (spec := source.specs[key]).nbytes <= _COPY_BYTES:
            self.write(key, source.read(key))
            return
        step = max(1, _COPY_BYTES // spec.row_bytes)
        for first_row in range(0, spec.shape[0], step):
            self.write(key, source.read(key, slice(first_row, first_row + step)), first_row)

    def finish(self) -> None:
        """Raise unless every tensor has been written in full. The files would otherwise hold zeros in its place."""
        for key, spec in self.checkpoint.specs.items():
            if self._written[key] != spec.nbytes:
                raise RuntimeError(f"{self._written[key]} bytes were written of {key}, which has {spec.nbytes}.")


def shard_files(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Return the name of a file for each key. The tensors fill files of up to 5 GB in their order."""
    numbers, count, used = {}, 1, 0
    for key, spec in specs.items():
        if used and used + spec.nbytes > _SHARD_BYTES:
            count, used = count + 1, 0
        numbers[key], used = count, used + spec.nbytes
    return {key: shard_name(number, count) for key, number in numbers.items()}


def shard_name(number: int, count: int) -> str:
    return SAFE_WEIGHTS_NAME if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def write_index(folder: Path, checkpoint: Checkpoint) -> None:
    """Write the index by which Transformers finds the files of `checkpoint`, unless it needs none."""
    files = {key: file.name for key, file in checkpoint.files.items()}
    if set(files.values()) != {SAFE_WEIGHTS_NAME}:
        index = {
            "metadata": {"total_size": sum(spec.nbytes for spec in checkpoint.specs.values())},
            "weight_map": files,
        }
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _shards(name: Name, revision: str | None, index: Path) -> Iterator[Path]:
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OSError(f"The {index.name} of {name} is damaged ({error!r}). Save or download it again.") from error
    for shard in shards:
        if not (found := find_file(name, shard, revision)):
            raise FileNotFoundError(f"{name} lacks {shard}, which its {index.name} lists. Save or download it again.")
        yield Path(found)


def _lay_out(path: Path, specs: Mapping[str, TensorSpec]) -> None:
    """Write the header of a file, and give the file its full length."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in sorted(specs, key=lambda key: (-specs[key].dtype.itemsize, key)):  # so that every tensor is aligned
        begin, end = end, end + specs[key].nbytes
        header[key] = {"dtype": _DTYPE_NAMES[specs[key].dtype], "shape": specs[key].shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
