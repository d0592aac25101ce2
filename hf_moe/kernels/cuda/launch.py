"""What launchers are made of.

A launcher is a generator: given buffers and settings, it yields the launches that fill some of those buffers. `submit`
runs one on tensors, by way of a `Program` that it remembers.
"""

import math
import re
import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels.cuda import driver
from hf_moe.kernels.cuda.driver import Geometry, Gpu
from hf_moe.kernels.cuda.program import Launch, Pointer, Program, TensorMap

Launches = Iterator[Launch]

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.int32: "int",
    torch.int64: "i64",
}
C_ACTIVATIONS = {"silu": "Silu", "gelu_tanh": "GeluTanh", "gelu": "Gelu", "relu": "Relu", None: "Identity"}

_MOST_REMEMBERED = 1024
_remembered: dict[Hashable, Program] = {}


@dataclass(slots=True)
class Buffer:
    """All that a launcher may know of a contiguous tensor."""

    gpu: Gpu
    address: Pointer
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def submit(launcher: Callable[..., Launches], *arguments: Any) -> None:
    """Queue a launcher's launches on torch's current stream. Each tensor among the arguments becomes a buffer."""
    facts, tensors = [], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
            argument = (argument.shape, argument.dtype)
        facts.append(argument)
    on, addresses = driver.gpu(tensors[0].get_device()), [tensor.data_ptr() for tensor in tensors]
    if 0 in addresses:
        _refuse_wrappers(tensors)

    key = (launcher, on, on.stream(), *facts)
    if (program := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        number = count()
        buffers = [
            Buffer(on, Pointer(next(number)), a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments
        ]
        program = _remembered[key] = Program(on, launcher(*buffers))
    program.run(addresses)


def _refuse_wrappers(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(
                f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own. The kernels need "
                "plain tensors: pass its local or dequantised form."
            )


class Kernel:
    """A kernel in csrc/, compiled and loaded when a device first needs it.

    `layout` is its Params struct in the notation of the `struct` module. A call gives those fields in order, with
    buffers, pointers or None for the pointers, and yields the launch.
    """

    def __init__(self, name: str, header: str, kernel: str, layout: str, cluster: int = 1) -> None:
        self._params, self._cluster = struct.Struct(layout + "0P"), cluster
        self._positions = _positions(layout)
        self._functions: dict[Gpu, Any] = {}
        self.defines: dict[str, object] = {
            "NAME": f"hf_moe_{name}",
            "HEADER": f"<{header}>",
            "KERNEL": kernel,
            "PARAMS_BYTES": self._params.size,
        }

    def __call__(self, on: Gpu, blocks: int, threads: int, *fields: Any, shared: int = 0, layers: int = 1) -> Launches:
        # Loaded even for no blocks, so that a larger batch later has nothing to compile.
        if on not in self._functions:
            self._functions[on] = on.load(self.defines, shared)
        if not blocks:
            return
        values, blanks = [], []
        for position, field in zip(self._positions, fields, strict=True):
            if isinstance(field, Buffer | Pointer | TensorMap):
                blanks.append((position, field.address if isinstance(field, Buffer) else field))
                field = b"" if isinstance(field, TensorMap) else None
            values.append(0 if field is None else field)
        geometry = Geometry(blocks, layers, threads, shared, self._cluster)
        yield Launch(self._functions[on], geometry, self._params.pack(*values), blanks)


def _positions(layout: str) -> list[int]:
    """Where each field of a `struct` layout starts."""
    positions, before = [], ""
    for repeat, code in re.findall(r"(\d*)(\D)", layout):
        for field in [repeat + code] if code in "sx" else [code] * int(repeat or 1):
            before += field
            if code != "x":
                positions.append(struct.calcsize(before) - struct.calcsize(field))
    return positions


def instance(template: str, *arguments: object) -> str:
    """Spell a C++ template's instance, from dtypes, booleans, integers and names."""
    words = (
        C_TYPES[a] if isinstance(a, torch.dtype) else str(a).lower() if isinstance(a, bool) else str(a)
        for a in arguments
    )
    return f"{template}<{','.join(words)}>"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(tensor: Any) -> Any:
    """A tensor, or None. Kernels move 16 bytes at a time, and a view into a larger buffer can start anywhere."""
    return tensor.clone() if tensor is not None and tensor.data_ptr() % 16 else tensor


class Workspace:
    """Temporary buffers, given by shape and dtype, in one allocation."""

    def __init__(self, *layout: tuple[tuple[int, ...], torch.dtype]) -> None:
        sizes = (ceil_div(math.prod(shape) * dtype.itemsize, 256) * 256 for shape, dtype in layout)
        *starts, self._bytes = accumulate(sizes, initial=0)
        self._parts = list(zip(starts, layout, strict=True))

    def allocate(self, beside: Tensor) -> Tensor:
        return beside.new_empty(self._bytes, dtype=torch.uint8)

    def cut(self, memory: Buffer) -> list[Buffer]:
        return [Buffer(memory.gpu, memory.address.ahead(start), *part) for start, part in self._parts]
