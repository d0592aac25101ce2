"""Runs launchers on tensors.

Small models and generation are bound by the host. Checking a layer's arguments, and deciding its grids, tiles and
parameters, takes the host far longer than launching does. But all that depends only on the tensors' layouts, which
every layer of a model shares, so it is done once and cached.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from itertools import count
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor

from hf_moe.compat.compiler import allocator, unobserved
from hf_moe.kernels.runtime import driver
from hf_moe.kernels.runtime.interception import Interceptor
from hf_moe.kernels.runtime.launch import Buffer, Launches, Scratch
from hf_moe.kernels.runtime.layouts import conformed, laid_out, layouts_of
from hf_moe.kernels.runtime.params import Pointer
from hf_moe.kernels.runtime.program import Program

Made = TypeVar("Made")

_MOST_CACHED = 1024
_cache: dict[Hashable, Any] = {}


def cached(name: Hashable, tensors: Sequence[Tensor | None], make: Callable[[], Made]) -> Made:
    """Return `make()`, which is called only once for this name and these layouts. Its result must hold no tensor."""
    with unobserved():
        key = (name, *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors])
    try:
        return _cache[key]
    except KeyError:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
    return _cache.setdefault(key, make())


class Routine:
    """The launches of one launcher, prepared for one set of layouts.

    The launcher gets `arguments` and then `results`, with a buffer in place of each tensor, inside named tuples too.
    These tensors are only examples, and may be on the meta device. A call takes and returns tensors in the order in
    which they appear there.
    """

    def __init__(
        self,
        device: torch.device,
        launcher: Callable[..., Launches],
        arguments: Sequence[Any],
        results: Sequence[Any] = (),
    ) -> None:
        scratch, numbers = Scratch(driver.gpu(device.index)), count()
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []

        def as_buffers(value: Any, examples: list[Tensor]) -> Any:
            if isinstance(value, Tensor):
                examples.append(value)
                return Buffer(scratch, Pointer(next(numbers)), tuple(value.shape), value.stride(), value.dtype)
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                return type(value)(*[as_buffers(field, examples) for field in value])
            return value

        buffers = [as_buffers(argument, inputs) for argument in arguments]
        buffers += [as_buffers(result, outputs) for result in results]
        self._program = Program(scratch.gpu, launcher(*buffers))
        self._layouts = layouts_of(inputs)
        workspace = torch.empty(scratch.end.offset, dtype=torch.uint8, device="meta")
        self._allocate_results, self._allocate_workspace = allocator(outputs, device), allocator([workspace], device)

    def __call__(self, tensors: Sequence[Tensor], interceptor: Interceptor | None = None) -> list[Tensor]:
        """Queue the launches on torch's current stream, with `tensors` for those among the arguments."""
        return self.run(tensors if self.conforms(tensors) else self.conform(tensors), interceptor)

    def conforms(self, tensors: Sequence[Tensor]) -> bool:
        with unobserved():
            return layouts_of(tensors) == self._layouts

    def conform(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return `tensors`, with a copy in place of each whose dtype or strides differ from its example's."""
        return conformed(tensors, self._layouts)

    def run(self, tensors: Sequence[Tensor], interceptor: Interceptor | None = None) -> list[Tensor]:
        """Launch on tensors that conform, and return new results. Results whose example was None are left out."""
        with unobserved():
            addresses = [*map(Tensor.data_ptr, tensors)]
            if 0 in addresses or reduce(or_, addresses) % 16:
                tensors = [*map(_addressable, tensors)]
                addresses = [*map(Tensor.data_ptr, tensors)]
            results = self._allocate_results()
            addresses += map(Tensor.data_ptr, results)
            if interceptor is None:
                self._launch(addresses)
            else:
                interceptor(self._launch, addresses)
        return results

    def _launch(self, addresses: Sequence[int]) -> None:
        """Queue the launches for the arguments and results at these `addresses`, in a workspace of their own."""
        (workspace,) = self._allocate_workspace()
        self._program.run((*addresses, workspace.data_ptr()))


def submit(launcher: Callable[..., Launches], *arguments: Any) -> None:
    """Run a launcher whose results are among its arguments."""
    first, *_ = tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    name = (launcher, *[Tensor if isinstance(argument, Tensor) else argument for argument in arguments])
    cached(name, tensors, lambda: Routine(first.device, launcher, arguments)).run(tensors)


def _addressable(tensor: Tensor) -> Tensor:
    """Return `tensor`, or an aligned copy. A view can start anywhere, but kernels move 16 bytes at a time."""
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(
            f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own. The kernels need "
            "plain tensors: pass its local or dequantized form."
        )
    read_singly = tensor.dtype in (torch.int32, torch.int64, torch.bool)  # indexes, masks and float32 scales
    if tensor.data_ptr() % 16 and not read_singly:
        return laid_out(tensor, tensor.dtype, tensor.stride())
    return tensor
