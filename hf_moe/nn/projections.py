"""Reads a module of stacked experts, ours or Transformers', as the values that the kernels take."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_moe.kernels import Adapter, Projection, QuantizedWeight
from hf_moe.kernels.activations import Traced, trace
from hf_moe.kernels.formats.fp8 import E4M3, FP8
from hf_moe.kernels.types import StackedWeight

Adapters = Mapping[str, Adapter] | None
"""The adapters of a module of experts, each under the name of the weight that it adapts."""
Refill = Callable[[], object]
"""Puts lent weights back where they were lent, ready for the current stream."""

OWNER = "weight_owner"
"""The attribute of a module of experts that holds its `WeightOwner`, if it has one."""


class WeightOwner(Protocol):
    """Keeps a layer's frozen expert weights somewhere else than on the device that computes with them."""

    def lend(self, experts: Any, device: torch.device, is_sparse: bool = False) -> AbstractContextManager[Refill]:
        """Return a context in which `experts` hold their weights on `device`, and have no owner.

        The weights are ready for the current stream. Their memory may be reused afterwards, so a backward pass must
        first call the function that the context gives. `is_sparse` says that only a few experts will be read.
        """


def owner_of(module: Any) -> WeightOwner | None:
    return module.__dict__.get(OWNER)


def run_experts(
    module: Any, compute: Callable[[Projection, Projection], Tensor], index: Tensor, adapters: Adapters = None
) -> Tensor:
    """Return `compute(up, down)` on the projections of `module`, for one call that chooses the experts in `index`.

    Every call of the experts gets its weights here and nowhere else.
    """
    if (owner := owner_of(module)) is None:
        return compute(*_projections(module, adapters, None))
    if torch.compiler.is_compiling():  # No graph can hold an owner's copies. Compiled blocks borrow the weights first.
        return torch.compiler.disable(run_experts)(module, compute, index, adapters)
    with owner.lend(module, index.device, is_sparse=index.numel() <= len(module.down_proj)) as refill:
        return compute(*_projections(module, adapters, refill))


def _projections(module: Any, adapters: Adapters, refill: Refill | None) -> list[Projection]:
    found = []
    for name in weight_names(module):
        weight, bias = weight_of(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        refetch = None if refill is None else partial(_refilled, weight, refill)
        found.append(Projection(weight, bias, adapters.get(name) if adapters else None, refetch))
    return found


def _refilled(weight: StackedWeight, refill: Refill) -> StackedWeight:
    refill()
    return weight


def weight_names(module: Any) -> tuple[str, str]:
    """Return the attribute names of the up- and the down-projection's weights."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weight_of(module: Any, name: str) -> StackedWeight:
    """Return the weight `name` where the module stores it, as (E, out, in).

    A quantized weight's codes stand under its own name. Its scales and its format's name stand beside them, under that
    name with `_scales` and `_format`.
    """
    weight = getattr(module, name)
    if (format := module.__dict__.get(f"{name}_format")) is not None:
        return QuantizedWeight(format, weight, getattr(module, f"{name}_scales"))
    if weight.dtype.itemsize == 1:
        return _quantized_by_transformers(module, name)
    return weight.mT if module.is_transposed else weight


def _quantized_by_transformers(module: Any, name: str) -> QuantizedWeight:
    """Read a weight of Transformers' `FP8Experts`, which also hold formats that the kernels cannot decode."""
    values, block = getattr(module, name), getattr(module, "block_size", None)
    if values.dtype != E4M3 or tuple(block or ()) != FP8.block:
        raise ValueError(
            f"{type(module).__name__} holds {name} as {values.dtype} with block_size={block}, but hf_moe reads only "
            f"E4M3 in blocks of {FP8.block}. Load the model with FineGrainedFP8Config(dequantize=True)."
        )
    return QuantizedWeight.from_published(FP8.name, {"": values, "_scale_inv": getattr(module, f"{name}_scale_inv")})


def traced(module: Any, function: Callable[[Any, Tensor], Tensor], *parts: object) -> Traced:
    """Return `function(module, h)` as an activation. It is traced once, and again if one of its `parts` is replaced."""
    known = module.__dict__.get("_hf_moe_formula")
    if known is None or any(old is not new for old, new in zip(known[1:], parts, strict=True)):
        known = (_formula(module, function), *parts)
        if not torch.compiler.is_compiling():
            module.__dict__["_hf_moe_formula"] = known
    return Traced(lambda h: function(module, h), known[0])


@torch.compiler.assume_constant_result
def _formula(module: Any, function: Callable[[Any, Tensor], Tensor]) -> str | None:
    up, down = (weight_of(module, name).shape for name in weight_names(module))
    return trace(lambda h: function(module, h), up[-2], down[-1])
