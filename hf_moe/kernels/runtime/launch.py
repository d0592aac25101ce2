"""What launchers are made of.

A launcher is a generator: given buffers and settings, it yields the launches that fill some of those buffers. `submit`
runs one on tensors, by way of a `Program` that it remembers.
"""

import math
import re
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor

from hf_moe.kernels.runtime import driver
from hf_moe.kernels.runtime.compiler import Source
from hf_moe.kernels.runtime.driver import Geometry, Gpu
from hf_moe.kernels.runtime.params import Params, Pointer
from hf_moe.kernels.runtime.program import Launch, Program

Result = TypeVar("Result")
Making = Generator[Launch, None, Result]
"""Launches, and then what they made."""
Launches = Making[None]

_C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.int32: "int",
    torch.int64: "i64",
}
_MOST_REMEMBERED = 1024
_remembered: dict[Hashable, tuple[Program, int]] = {}


class Scratch:
    """A program's temporary buffers, which take one allocation for each run."""

    def __init__(self, on: Gpu, tensor: int) -> None:
        self.gpu, self.end = on, Pointer(tensor)

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> "Buffer":
        address, self.end = self.end, self.end.ahead(ceil_div(math.prod(shape) * dtype.itemsize, 256) * 256)
        return Buffer(self, address, shape, _dense_strides(shape), dtype)


@dataclass(frozen=True, slots=True)
class Buffer:
    """All that a launcher may know of a tensor."""

    scratch: Scratch
    address: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def mT(self) -> "Buffer":
        (*stack, rows, columns), (*outer, down, across) = self.shape, self.strides
        return replace(self, shape=(*stack, columns, rows), strides=(*outer, across, down))

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> "Buffer":
        """A temporary buffer, by default of this one's dtype."""
        return self.scratch.new(shape, dtype or self.dtype)

    def view(self, *shape: int) -> "Buffer":
        """The start of this one's memory, under another shape."""
        return replace(self, shape=shape, strides=_dense_strides(shape))


def submit(launcher: Callable[..., Launches], *arguments: Any) -> None:
    """Queue a launcher's launches on torch's current stream. Each tensor among the arguments becomes a buffer."""
    facts, tensors = [], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
            argument = (argument.shape, argument.stride(), argument.dtype)
        facts.append(argument)
    on, addresses = driver.gpu(tensors[0].get_device()), [tensor.data_ptr() for tensor in tensors]
    if 0 in addresses:
        _refuse_wrappers(tensors)
    if reduce(or_, addresses) % 16 and any(map(_misaligned, tensors)):
        return submit(launcher, *[argument.clone() if _misaligned(argument) else argument for argument in arguments])

    key = (launcher, on, on.stream(), *facts)
    program, scratch_bytes = _remembered.get(key) or _remember(key, launcher, Scratch(on, len(tensors)), arguments)
    if scratch_bytes:
        scratch = tensors[0].new_empty(scratch_bytes, dtype=torch.uint8)
    program.run([*addresses, scratch.data_ptr() if scratch_bytes else 0])


def _remember(
    key: Hashable, launcher: Callable[..., Launches], scratch: Scratch, arguments: tuple[Any, ...]
) -> tuple[Program, int]:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    number = count()
    buffers = [
        Buffer(scratch, Pointer(next(number)), tuple(a.shape), a.stride(), a.dtype) if isinstance(a, Tensor) else a
        for a in arguments
    ]
    _remembered[key] = entry = Program(scratch.gpu, launcher(*buffers)), scratch.end.offset
    return entry


def _misaligned(value: object) -> bool:
    """Kernels move all but indexes and masks 16 bytes at a time, and an input that is a view can start anywhere."""
    if not isinstance(value, Tensor) or value.dtype in (torch.int32, torch.int64, torch.bool):
        return False
    return value.data_ptr() % 16 > 0


def _refuse_wrappers(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(
                f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own. The kernels need "
                "plain tensors: pass its local or dequantised form."
            )


def launch(header: str, kernel: str, geometry: Geometry, /, **fields: Any) -> Launches:
    """Launch a kernel of csrc/. `fields` are those of its Params, by name and in order."""
    params = Params(fields)
    # Profiles show the name: the kernel's own, then that of the operation that it runs, if any.
    words = re.findall("[A-Z][a-z0-9]*", "".join(kernel.split("<")[: 2 if header.startswith("gemm/") else 1]))
    name = "_".join(["hf_moe", *words]).lower()
    yield Launch(Source(name, header, kernel, len(params.content), tuple(params.fields)), geometry, params)


def instance(template: str, *arguments: object) -> str:
    """Spell a C++ template's instance, from dtypes, booleans, integers and names."""
    words = (
        _C_TYPES[a] if isinstance(a, torch.dtype) else str(a).lower() if isinstance(a, bool) else str(a)
        for a in arguments
    )
    return f"{template}<{','.join(words)}>"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
