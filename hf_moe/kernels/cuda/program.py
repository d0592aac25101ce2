"""Sequences of launches that are worked out once, and then run on any addresses.

The host is what bounds small models and generation. Deciding a layer's grids, tiles and parameters takes it far longer
than launching does, but depends only on shapes, which every layer of a model shares.
"""

import ctypes
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from hf_moe.kernels.cuda.driver import Geometry, Gpu

Layout = tuple[tuple[int, ...], ...]


class Pointer(NamedTuple):
    """So many bytes into one of the tensors that a program is run on."""

    tensor: int
    offset: int = 0

    def ahead(self, offset: int) -> "Pointer":
        return Pointer(self.tensor, self.offset + offset)


class TensorMap(NamedTuple):
    """128 bytes for TMA. `layout` has the arguments of `Gpu.tensor_map` that follow the address."""

    base: Pointer
    layout: Layout


class Launch(NamedTuple):
    function: Any
    geometry: Geometry
    params: bytes
    blanks: list[tuple[int, Pointer | TensorMap]]
    """What is still to be written into `params`, and where."""


class Program:
    def __init__(self, on: Gpu, launches: Iterable[Launch]) -> None:
        self._on, self._lock = on, threading.Lock()
        self._calls: list[tuple[Any, ...]] = []
        self._pointers: list[tuple[memoryview, int, int, int]] = []
        self._maps: list[tuple[memoryview, int, int, Layout]] = []
        self._keep_alive: list[object] = []
        for function, geometry, params, blanks in launches:
            memory = ctypes.create_string_buffer(params, len(params))
            handle = ctypes.c_void_p(ctypes.addressof(memory))
            self._keep_alive.append((memory, handle))
            self._calls.append(on.prepare(function, geometry, ctypes.addressof(handle)))
            octets = memoryview(memory).cast("B")
            words = octets.cast("Q")
            for position, blank in blanks:
                if isinstance(blank, Pointer):
                    self._pointers.append((words, position // 8, *blank))
                else:
                    self._maps.append((octets[position : position + 128], *blank.base, blank.layout))

    def run(self, addresses: list[int]) -> None:
        with self._lock:  # the driver copies the parameters as it launches, and until then they are this thread's
            for words, slot, tensor, offset in self._pointers:
                words[slot] = addresses[tensor] + offset
            for octets, tensor, offset, layout in self._maps:
                octets[:] = _tensor_map(self._on, addresses[tensor] + offset, layout)
            self._on.launch(self._calls)


@lru_cache(maxsize=8192)  # torch's allocator hands out the same large blocks step after step
def _tensor_map(on: Gpu, address: int, layout: Layout) -> bytes:
    return on.tensor_map(address, *layout)
