"""The elementwise operations that a model applies between its head and its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.loss import Scoring

aten = torch.ops.aten


class Step(NamedTuple):
    """One such operation, as a cast or a scaling. Its `function` takes the logits, and then the `constants`."""

    function: Callable[..., Tensor]
    constants: tuple[Any, ...]


def after(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    """Return what the `steps` make of the `logits`."""
    for function, constants in steps:
        logits = function(logits, *constants)
    return logits


def as_scoring(steps: tuple[Step, ...], dtype: torch.dtype) -> Scoring | None:
    """Return the `steps` in the kernel's terms, or None unless they are a scaling or a soft cap that ends in float32.

    `dtype` is that of the head's own logits.
    """
    scale, cap = 1.0, None
    for function, constants in steps:
        if function is Tensor.to:
            (dtype,) = constants
        elif function is aten.tanh.default and cap is None:
            cap = 1.0
        elif function in (aten.mul.Tensor, aten.div.Tensor) and all(constants):
            factor = constants[0] if function is aten.mul.Tensor else 1 / constants[0]
            scale, cap = (scale * factor, None) if cap is None else (scale, cap * factor)
        elif function is not aten.clone.default:
            return None
    return Scoring(scale, cap) if dtype == torch.float32 else None
