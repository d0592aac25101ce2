"""The frozen copy of an adapter that TRL's trainers use as their reference, as of TRL 1.20 to 1.21.

TRL adds it as a trainer is built, but a sharded model can take no new weights by then.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hf_moe.compat.trainer import replaced

_TRAINED, REFERENCE = "default", "ref"


def add_reference_adapter(model: Any) -> None:
    """Give the PeftModel `model` the copy of its adapter that TRL would add. Call this before it is sharded."""
    model.add_adapter(REFERENCE, model.peft_config[_TRAINED])
    fill_reference_adapter(model)


def fill_reference_adapter(model: Any) -> None:
    """Copy each weight of the adapter to the reference. TRL 1.20 misses those that adapt an embedding."""
    for name, weight in model.named_parameters():
        if _TRAINED in name.split("."):
            model.get_parameter(_renamed(name, _TRAINED, REFERENCE)).data.copy_(weight.data)


@contextmanager
def keeping_adapters(model: Any) -> Iterator[None]:
    """Have a trainer that is built inside leave the adapters of `model` as they are. It copies each onto itself."""
    get_parameter = model.get_parameter
    with (
        replaced(model, "add_adapter", lambda *_: None),
        replaced(model, "get_parameter", lambda name: get_parameter(_renamed(name, REFERENCE, _TRAINED))),
    ):
        yield


def _renamed(name: str, adapter: str, other: str) -> str:
    """Return the name of the `other` adapter's counterpart to a weight. The adapter's name may be its last part."""
    return ".".join(other if part == adapter else part for part in name.split("."))
