"""Runs launchers on tensors.

The host is what bounds small models and generation. Checking a layer's arguments, and deciding its grids, tiles and
parameters, takes it far longer than launching does. But all that depends only on the tensors' layouts, which every
layer of a model shares, so it is done once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor

from hf_moe.compat.compiler import allocator, unobserved
from hf_moe.gaps import present
from hf_moe.kernels.runtime import driver
from hf_moe.kernels.runtime.launch import Buffer, Launches, Scratch
from hf_moe.kernels.runtime.params import Pointer
from hf_moe.kernels.runtime.program import Program

Made = TypeVar("Made")

_MOST_REMEMBERED = 1024
_remembered: dict[Hashable, Any] = {}


def remembered(name: Hashable, tensors: Sequence[Tensor | None], make: Callable[[], Made]) -> Made:
    """What `make` returned for this name and tensors like these. That should hold no tensor."""
    with unobserved():
        key = (name, *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors])
    try:
        return _remembered[key]
    except KeyError:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
    return _remembered.setdefault(key, make())


class Routine:
    """A launcher, worked out for one set of layouts.

    The launcher gets `arguments` and then `results`, with a buffer in place of each tensor, within lists too. These
    tensors are only examples, and may be on the meta device.
    """

    def __init__(
        self,
        device: torch.device,
        launcher: Callable[..., Launches],
        arguments: Sequence[Any],
        results: Sequence[Tensor | None] = (),
    ) -> None:
        scratch, layouts = Scratch(driver.gpu(device.index)), []

        def buffers(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return [*map(buffers, value)] if isinstance(value, list) else value
            layouts.append((value.dtype, value.stride()))
            return Buffer(scratch, Pointer(len(layouts) - 1), tuple(value.shape), value.stride(), value.dtype)

        given = buffers([*arguments])
        self._layouts = layouts.copy()
        self._program = Program(scratch.gpu, launcher(*given, *buffers([*results])))
        room = torch.empty(scratch.end.offset, dtype=torch.uint8, device="meta")
        self._allocate = allocator(present((*results, room)), device)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Queue the launches on torch's current stream, with `tensors` for those among the arguments."""
        return self.run(tensors if self.conforms(tensors) else self.conform(tensors))

    def conforms(self, tensors: Sequence[Tensor]) -> bool:
        with unobserved():
            return [(tensor.dtype, tensor.stride()) for tensor in tensors] == self._layouts

    def conform(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy those whose dtype or strides are not their example's."""
        with unobserved():
            return [
                tensor if (tensor.dtype, tensor.stride()) == layout else laid_out(tensor, *layout)
                for tensor, layout in zip(tensors, self._layouts, strict=True)
            ]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Take tensors that conform, and return new results. Those that were None are left out."""
        with unobserved():
            addresses = [*map(Tensor.data_ptr, tensors)]
            if 0 in addresses or reduce(or_, addresses) % 16:
                tensors = [*map(_addressable, tensors)]
                addresses = [*map(Tensor.data_ptr, tensors)]
            results = self._allocate()
            self._program.run((*addresses, *map(Tensor.data_ptr, results)))
        return results[:-1]  # the last is scratch


def submit(launcher: Callable[..., Launches], *arguments: Any) -> None:
    """Run a launcher whose results are among its arguments."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    name = (launcher, *[Tensor if isinstance(argument, Tensor) else argument for argument in arguments])
    remembered(name, tensors, lambda: Routine(tensors[0].device, launcher, arguments)).run(tensors)


def laid_out(tensor: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    """A copy with this dtype and these strides, of which some may be 0."""
    copy = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy


def _addressable(tensor: Tensor) -> Tensor:
    """Kernels move all but indexes and masks 16 bytes at a time, and an input that is a view can start anywhere."""
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(
            f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own. The kernels need "
            "plain tensors: pass its local or dequantised form."
        )
    if tensor.data_ptr() % 16 and tensor.dtype not in (torch.int32, torch.int64, torch.bool):
        return laid_out(tensor, tensor.dtype, tensor.stride())
    return tensor
