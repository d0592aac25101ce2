"""Reading the index of a Distributed Checkpoint without running it.

PyTorch unpickles that index, and every value that is not a tensor, with no restriction and no setting for one.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

_DESCRIPTIONS = {
    metadata.__name__: {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},  # Python 3.13
}


class UnsafePickleError(ValueError):
    """Loading a file would run code that the file names."""


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _DESCRIPTIONS.get(module, ()):
            raise UnsafePickleError(f"it calls {module}.{name}")
        return super().find_class(module, name)


def check_shards(index: Path) -> set[str]:
    """The keys in the `.metadata` file `index`, once its shards are known to be whole and to hold only data.

    Raises:
        UnsafePickleError: If PyTorch would run code to load them. Any other error means that they are damaged.
    """
    with index.open("rb") as file:
        described = _IndexUnpickler(file).load()
    for key, place in described.storage_data.items():
        shard = index.parent / place.relative_path
        if shard.stat().st_size < place.offset + place.length:
            raise EOFError(f"{shard.name} is cut short")
        if getattr(place, "transform_descriptors", None):
            raise UnsafePickleError(f"{shard.name} is encoded, which hides what it calls")
        if type(described.state_dict_metadata[key.fqn]) is not metadata.TensorStorageMetadata:
            with shard.open("rb") as file:
                file.seek(place.offset)
                load_data(io.BytesIO(file.read(place.length)))
    return set(described.state_dict_metadata)


def load_data(file: Path | io.BytesIO) -> Any:
    """What `torch.save` wrote to `file`, if that is tensors and plain values. A file's tensors are mapped, not read."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, Path))
    except pickle.UnpicklingError as error:
        raise UnsafePickleError("it holds more than tensors and plain values") from error
