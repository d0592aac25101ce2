"""What each of a compiled block's flat inputs is. torch.compile's guards keep that the same at every call."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

Places = tuple[int, ...]


class Roles(NamedTuple):
    """The places of each kind of input. They are found once, since the host's time for each block sets the pace.

    Attributes:
        weights: The parameters, whose layouts never change.
        activations: The other tensors.
        varying: The activations, and the inputs that are no tensors, such as sizes.
        differentiable: The inputs that want a gradient.
        device: Where the block runs. A scalar among its inputs may be on the host.
    """

    weights: Places
    activations: Places
    varying: Places
    differentiable: Places
    device: torch.device

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> Self:
        weights = tuple(place for place, value in enumerate(inputs) if isinstance(value, nn.Parameter))
        varying = tuple(place for place in range(len(inputs)) if place not in weights)
        return cls(
            weights=weights,
            activations=tuple(place for place in varying if isinstance(inputs[place], Tensor)),
            varying=varying,
            differentiable=tuple(place for place, value in enumerate(inputs) if is_differentiable(value)),
            device=next((v.device for v in inputs if isinstance(v, Tensor) and v.ndim), torch.device("cpu")),
        )


def is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def at(inputs: Sequence[Any], places: Places) -> list[Any]:
    return [inputs[place] for place in places]


def with_values(inputs: Sequence[Any], places: Places, values: Iterable[Any]) -> list[Any]:
    """Return a copy of `inputs` that has `values` at these `places`."""
    changed = list(inputs)
    for place, value in zip(places, values, strict=True):
        changed[place] = value
    return changed
