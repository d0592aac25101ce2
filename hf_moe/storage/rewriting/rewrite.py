"""Writing one checkpoint from another and a change to some of its parameters."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_moe.compat.conversions import Conversion, find_conversions
from hf_moe.kernels.formats import FORMATS
from hf_moe.storage.rewriting.checkpoint import CheckpointWriter, TensorSpec, write_index
from hf_moe.storage.rewriting.encodings import Encoding, Plain, StoredWeight
from hf_moe.storage.rewriting.stored_model import Read, StoredModel

# A weight that is read back may differ from what was meant by this share of its norm. Rounding stays well below.
_TOLERANCES = {None: 0.01} | {name: 0.1 if format.codes_per_element == 1 else 0.35 for name, format in FORMATS.items()}


class Change(NamedTuple):
    """A transform of a model's parameters, which gives any of them on demand."""

    names: Collection[str]
    """The parameters that may differ from those of the source checkpoint."""
    after: Read
    """Returns any parameter as it is to be written."""
    before: Callable[[str, int | None], Tensor | None] = lambda name, expert: None
    """Returns the value from which training moved a parameter, if it did. Rounding keeps that movement."""


class Rewritten(NamedTuple):
    stored: StoredModel
    """The checkpoint that was written."""
    rounded_to: list[str]
    """The dtypes and formats that could not hold a weight exactly."""
    share_kept: float | None
    """The written change, projected on the true change, over the length of the true change. None if there is none."""


def rewrite(
    source: StoredModel, change: Change, weights: Mapping[str, StoredWeight], model: PreTrainedModel, folder: Path
) -> Rewritten:
    """Write the weight files of `source` to `folder`, with `change` applied. One matrix is in memory at a time.

    A weight that neither changes nor gets another layout is copied bit for bit. Any other is read back as soon as it
    is written, and compared with what was meant.

    Args:
        source: The checkpoint to rewrite. Each weight goes to a file with the name of the one that it came from.
        change: The new values.
        weights: The keys, shapes and encodings to write.
        model: The structure of the model that they are for.
        folder: An empty folder, which the caller discards after an error.
    """
    writer = _lay_out(source, weights, model, folder)
    target, tally = StoredModel(writer.checkpoint, weights, model), _Tally()
    for conversion in tqdm(target.conversions, desc="Writing", unit=" weights", disable=None):
        keeps_layout = _keeps_layout(conversion, source, target)
        if keeps_layout and not any(name in change.names for name in conversion.names):
            source.copy(writer, conversion, None)
            continue
        for expert in target.pieces(conversion):
            after = {name: change.after(name, expert) for name in conversion.names}
            before = {name: change.before(name, expert) for name in after if name in change.names}
            moved = {name: old for name, old in before.items() if old is not None and not torch.equal(old, after[name])}
            if keeps_layout and not moved and _is_stored(after, source, expert):
                source.copy(writer, conversion, expert)  # Training left it alone, as it does an expert without tokens.
                continue
            starts = list((after | moved).values()) if moved else None
            target.write(writer, conversion, expert, starts, list(after.values()), source if keeps_layout else None)
            encoding = weights[conversion.all_keys[0]].encoding
            for name, meant in after.items():
                tally.add(name, target.read(name, expert), meant, moved.get(name), encoding)
    writer.finish()
    write_index(folder, writer.checkpoint)
    return Rewritten(target, sorted(tally.rounded_to), tally.kept / tally.total if tally.total else None)


@dataclass
class _Tally:
    """Checks each weight as it is read back, and adds up how much of the change it holds."""

    kept: float = 0.0
    """The product of the written change with the true change."""
    total: float = 0.0
    """The product of the true change with itself."""
    rounded_to: set[str] = field(default_factory=set)

    def add(self, name: str, written: Tensor, meant: Tensor, before: Tensor | None, encoding: Encoding) -> None:
        if not torch.equal(written, meant):
            kind = encoding.dtype if isinstance(encoding, Plain) else encoding.format
            self.rounded_to.add(str(kind).removeprefix("torch."))
            error = (torch.dist(written, meant) / meant.norm().clamp(min=1e-6)).item()
            if not error <= _TOLERANCES[encoding.format]:
                cause = f"differs by {error:.2g} of its norm as written" if meant.isfinite().all() else "is not finite"
                raise ValueError(
                    f"{name} {cause}, so nothing was kept. Use a wider format, or a run that did not diverge."
                )
        if before is not None:
            change = meant - before
            self.kept += (written - before).mul_(change).sum().item()
            self.total += change.square_().sum().item()


def _is_stored(parameters: Mapping[str, Tensor], source: StoredModel, expert: int | None) -> bool:
    return all(torch.equal(value, source.read(name, expert)) for name, value in parameters.items())


def _keeps_layout(conversion: Conversion, source: StoredModel, target: StoredModel) -> bool:
    """Return whether the parameters of `conversion` have the same keys, shapes and encodings in both checkpoints."""
    origin = source.conversion_of(conversion.names[0])
    if origin is None or origin.keys != conversion.keys:
        return False
    return all(source.weights[key] == target.weights[key] for key in conversion.all_keys)


def _lay_out(
    source: StoredModel, weights: Mapping[str, StoredWeight], model: PreTrainedModel, folder: Path
) -> CheckpointWriter:
    """Create the files. A weight under a new key goes where its parameter was, and a new parameter in the last file."""
    new_shapes = {key: weight.shape for key, weight in weights.items() if key not in source.weights}
    origins = {
        key: source.key_of(conversion.names[0])
        for conversion in find_conversions(model, new_shapes)
        for key in conversion.all_keys
        if source.conversion_of(conversion.names[0])
    }
    specs: dict[str, TensorSpec] = {}
    files: dict[str, str] = {}
    last_file = max(map(source.file_of, source.weights))
    for key, (shape, encoding) in weights.items():
        origin = origins.get(key, key)
        specs |= (parts := encoding.specs(key, shape))
        files |= dict.fromkeys(parts, source.file_of(origin) if origin in source.weights else last_file)
    return CheckpointWriter(folder, specs, files)
