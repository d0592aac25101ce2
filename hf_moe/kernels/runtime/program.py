"""Sequences of launches that are worked out once, and then run on any addresses.

The host is what bounds small models and generation. Deciding a layer's grids, tiles and parameters takes it far longer
than launching does, but depends only on shapes, which every layer of a model shares.
"""

import ctypes
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from hf_moe.kernels.runtime.compiler import Source
from hf_moe.kernels.runtime.driver import Geometry, Gpu
from hf_moe.kernels.runtime.params import Layout, Params, Pointer


class Launch(NamedTuple):
    source: Source
    geometry: Geometry
    params: Params


class Program:
    def __init__(self, on: Gpu, launches: Iterable[Launch]) -> None:
        self._on, self._lock = on, threading.Lock()
        self._calls: list[tuple[Any, ...]] = []
        self._pointers: list[tuple[memoryview, int, int, int]] = []
        self._maps: list[tuple[memoryview, int, int, Layout]] = []
        self._addresses: list[int] = []
        self._keep_alive: list[object] = []
        launches = list(launches)
        # A launch of no blocks is loaded too, so that a larger batch later has nothing to compile.
        on.load({source: geometry.shared_bytes for source, geometry, _ in launches})
        for source, geometry, params in launches:
            if geometry.blocks:
                self._add(source, geometry, params)

    def _add(self, source: Source, geometry: Geometry, params: Params) -> None:
        memory = ctypes.create_string_buffer(bytes(params.content), len(params.content))
        handle = ctypes.c_void_p(ctypes.addressof(memory))
        self._keep_alive.append((memory, handle))
        self._calls.append(self._on.prepare(source, geometry, ctypes.addressof(handle)))
        octets = memoryview(memory).cast("B")
        words = octets.cast("Q")
        for position, blank in params.blanks:
            if isinstance(blank, Pointer):
                self._pointers.append((words, position // 8, *blank))
            elif blank.base:
                self._maps.append((octets[position : position + 128], *blank.base, blank.layout))

    def run(self, addresses: list[int]) -> None:
        with self._lock:  # the driver copies the parameters as it launches, and until then they are this thread's
            if addresses != self._addresses:
                self._addresses = []
                for words, slot, tensor, offset in self._pointers:
                    words[slot] = addresses[tensor] + offset
                for octets, tensor, offset, layout in self._maps:
                    octets[:] = _tensor_map(self._on, addresses[tensor] + offset, layout)
                self._addresses = addresses
            self._on.launch(self._calls)


@lru_cache(maxsize=8192)  # torch's allocator hands out the same large blocks step after step
def _tensor_map(on: Gpu, address: int, layout: Layout) -> bytes:
    return on.tensor_map(address, *layout)
