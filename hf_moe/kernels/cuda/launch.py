"""Launching kernels at little cost to the host, which is what bounds small models and generation.

A launcher is a generator: given buffers and settings, it yields the launches that fill some of those buffers. `submit`
runs one on tensors. Torch's allocator hands out the same addresses step after step, so the launches are remembered,
and most calls only hand them to the driver again.
"""

import math
import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels.cuda import driver
from hf_moe.kernels.cuda.driver import Gpu, Launch

Launches = Iterator[Launch]

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.int32: "int",
    torch.int64: "i64",
}
C_ACTIVATIONS = {"silu": "Silu", "gelu_tanh": "GeluTanh", "gelu": "Gelu", "relu": "Relu", None: "Identity"}

_MOST_REMEMBERED = 4096
_remembered: dict[Hashable, list[Launch]] = {}


@dataclass(slots=True)
class Buffer:
    """All that a launcher may know of a contiguous tensor."""

    gpu: Gpu
    address: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if not self.address and self.size:
            raise TypeError(
                f"A tensor of shape {tuple(self.shape)} has no memory of its own, as a DTensor or a quantised tensor "
                "has none. The kernels need plain tensors: pass its local or dequantised form."
            )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def submit(launcher: Callable[..., Launches], *arguments: Any) -> None:
    """Queue a launcher's launches on torch's current stream. The first argument is a tensor; each becomes a buffer."""
    on = driver.gpu(arguments[0].get_device())
    seen = [(a.data_ptr(), a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments]
    key = (launcher, on, on.stream(), *seen)
    if (launches := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        buffers = [a if a is facts else Buffer(on, *facts) for a, facts in zip(arguments, seen, strict=True)]
        launches = _remembered[key] = list(launcher(*buffers))
    on.run(launches)


class Kernel:
    """A kernel in csrc/, compiled and loaded when a device first needs it.

    `layout` is its Params struct in the notation of the `struct` module. A call gives those fields in order, with
    buffers, addresses or None for the pointers, and yields the launch.
    """

    def __init__(self, name: str, header: str, kernel: str, layout: str, cluster: int = 1) -> None:
        self._params, self._cluster = struct.Struct(layout + "0P"), cluster
        self._functions: dict[Gpu, Any] = {}
        self.defines: dict[str, object] = {
            "NAME": f"hf_moe_{name}",
            "HEADER": f"<{header}>",
            "KERNEL": kernel,
            "PARAMS_BYTES": self._params.size,
        }

    def __call__(
        self, on: Gpu, blocks: int, threads: int, *fields: object, shared: int = 0, layers: int = 1
    ) -> Launches:
        # Loaded even for no blocks, so that a larger batch later has nothing to compile.
        if on not in self._functions:
            self._functions[on] = on.load(self.defines, shared)
        if blocks:
            params = self._params.pack(*[f.address if type(f) is Buffer else 0 if f is None else f for f in fields])
            yield on.prepare(self._functions[on], params, (blocks, layers), threads, shared, self._cluster)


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
        return [Buffer(memory.gpu, memory.address + start, *part) for start, part in self._parts]
