"""The launcher for csrc/copies.cuh."""

import ctypes
from collections.abc import Sequence

from hf_moe.kernels.runtime.driver import Geometry
from hf_moe.kernels.runtime.launch import Launches, ceil_div, launch
from hf_moe.kernels.runtime.params import Pointer

_MOST_COPIES = 32
_BLOCK_BYTES = 16384
_UNUSED = {"from": None, "to": None, "bytes": ctypes.c_int64(0), "first_block": 0}


def copy(sizes: Sequence[int]) -> Launches:
    """Make copies of these `sizes` in bytes. The program runs on the addresses of all targets, then of all sources."""
    for first in range(0, len(sizes), _MOST_COPIES):
        copies, blocks = [], 0
        for number, size in enumerate(sizes[first : first + _MOST_COPIES], first):
            addresses = {"from": Pointer(len(sizes) + number), "to": Pointer(number)}
            copies.append(addresses | {"bytes": ctypes.c_int64(size), "first_block": blocks})
            blocks += ceil_div(size, _BLOCK_BYTES)
        table = copies + [_UNUSED] * (_MOST_COPIES - len(copies))
        yield from launch("copies.cuh", "Copies", Geometry(blocks), copies=table, count=len(copies))
