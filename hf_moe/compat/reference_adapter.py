"""The frozen copy of an adapter that TRL's trainers use as their reference, for a model that is sharded.

TRL adds it as a trainer is built, but a sharded model can take no new weights by then. This holds in TRL 1.20 to 1.21.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hf_moe.compat.trainer import replaced

_TRAINED, _REFERENCE = "default", "ref"


def add_reference_adapter(model: Any) -> None:
    """Give the PeftModel `model` the copy of its adapter that TRL would add. Call this before it is sharded."""
    model.add_adapter(_REFERENCE, model.peft_config[_TRAINED])
    weights = dict(model.named_parameters())
    with torch.no_grad():
        for name in (name for name in weights if f".{_TRAINED}." in name):
            weights[name.replace(f".{_TRAINED}.", f".{_REFERENCE}.")].copy_(weights[name])


@contextmanager
def keeping_adapters(model: Any) -> Iterator[None]:
    """Have a trainer that is built inside leave the adapters of `model` as they are. It copies each onto itself."""
    get_parameter = model.get_parameter
    with (
        replaced(model, "add_adapter", lambda *_: None),
        replaced(model, "get_parameter", lambda name: get_parameter(name.replace(f".{_REFERENCE}.", f".{_TRAINED}."))),
    ):
        yield
