"""Launches the tensor-core GEMMs of csrc/gemm/. operations.cuh says what each computes."""

import struct
from functools import cache, lru_cache

import torch
from torch import Tensor

from hf_moe.kernels.cuda import tiles
from hf_moe.kernels.cuda.driver import C_ACTIVATIONS, Gpu, Kernel, ceil_div, instance
from hf_moe.kernels.cuda.routing import PlanAddresses
from hf_moe.kernels.cuda.tiles import BOX

_WINDOW = 2**30
_MATRIX = struct.Struct("128sPii48x")
_LAYOUT = f"{_MATRIX.size}s" * 5 + "8P4i48x"
_TEMPLATES = {"linear": "Linear", "up": "Up", "down_gradient": "DownGradient", "weight_gradient": "WeightGradient"}
# Threads, bytes of shared memory, and blocks to a multiprocessor.
_BLOCKS = {"sm90": (384, 28 * 8192 + 128, 1), "sm80": (128, 12 * 8192, 2)}


def saved_width(inner: int, parts: int) -> int:
    """How many numbers a row of the saved pre-activation takes."""
    return ceil_div(inner, 32) * 32 * parts


@cache
def _kernel(
    backend: str, operation: str, dtype: torch.dtype, n: int, depth: int, parts: int, *options: object
) -> tuple[Kernel, int]:
    """The kernel for an operation of these sizes, and how many tiles it takes to span n."""
    tile = tiles.choose(backend, operation, n, depth, parts)
    kernel = instance(backend.title(), instance(_TEMPLATES[operation], dtype, instance("Share", *tile), *options))
    across = ceil_div(n, tile.pieces * BOX // (parts if operation == "up" else 1))
    return Kernel(f"{operation}_{backend}", f"gemm/{backend}.cuh", kernel, _LAYOUT, 2 if backend == "sm90" else 1), across


@lru_cache(maxsize=4096)  # torch's allocator hands out the same addresses step after step
def _describe(mapped_on: Gpu | None, address: int, rows: int, width: int, stride: int) -> bytes:
    tensor_map = b""
    if mapped_on:  # see WINDOW in sm90_ptx.cuh
        pitch = 2 * stride
        sizes, strides = (width, _WINDOW, rows + 1, _WINDOW + 1), (pitch, pitch, 2**64 // _WINDOW - pitch)
        tensor_map = mapped_on.tensor_map(address, sizes, strides, (BOX, BOX, 1, 1))
    return _MATRIX.pack(tensor_map, address, width, stride)


class Gemms:
    """The GEMMs over one plan of `size` rows. Each fills the tensors that it is given.

    A GEMM marked `independent` uses nothing that the launch before it writes, and may start before that one ends.
    """

    def __init__(self, on: Gpu, backend: str, plan: PlanAddresses, size: int, num_experts: int) -> None:
        self._on, self._backend, self._plan, self._size, self._num_experts = on, backend, plan, size, num_experts
        self._mapped_on = on if backend == "sm90" else None
        self._row_tiles = size // (2 * BOX) + min(num_experts, size)  # at most

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, transposed: bool, independent: bool = False
    ) -> Tensor:
        """`weight` is (E, n, depth), or (E, depth, n) if `transposed`."""
        n = out.shape[1]
        kernel, across = _kernel(self._backend, "linear", x.dtype, n, x.shape[1], 1, transposed, bias is not None)
        matrices = (self._matrix(x), self._matrix(weight), self._matrix(out), b"", b"")
        self._launch(kernel, self._row_tiles * across, matrices, n, bias=bias, independent=independent)
        return out

    def up(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, a: Tensor, h: Tensor | None) -> None:
        n = a.shape[1]
        parts = weight.shape[1] // n
        options = (C_ACTIVATIONS[activation], parts, bias is not None)
        kernel, across = _kernel(self._backend, "up", x.dtype, n, x.shape[1], parts, *options)
        matrices = (self._matrix(x), self._matrix(weight), self._matrix(a), b"", b"")
        self._launch(kernel, self._row_tiles * across, matrices, n, bias=bias, saved=h)

    def down_gradient(
        self, dy: Tensor, weight: Tensor, h: Tensor, weights: Tensor, activation: str, scaled: Tensor, dh: Tensor
    ) -> Tensor:
        """Also returns the dots, (column tiles, R), whose sum is the routing weights' gradient."""
        n = weight.shape[2]
        parts = dh.shape[1] // n
        options = (C_ACTIVATIONS[activation], parts)
        kernel, across = _kernel(self._backend, "down_gradient", dy.dtype, n, dy.shape[1], parts, *options)
        dots = weights.new_empty((across, self._size))
        matrices = (
            self._matrix(dy),
            self._matrix(weight),
            self._matrix(scaled),
            _describe(self._mapped_on, dh.data_ptr(), self._size, n, parts * n),
            _describe(self._mapped_on, dh.data_ptr() + 2 * n, self._size, n, 2 * n) if parts == 2 else b"",
        )
        self._launch(kernel, self._row_tiles * across, matrices, n, weights=weights, saved=h, dots=dots)
        return dots

    def weight_gradient(self, a: Tensor, b: Tensor, out: Tensor, flipped: bool, independent: bool = False) -> Tensor:
        """`a` is in token order if the plan has tokens. `out` is (E, a's width, b's width), or the reverse."""
        m, n = a.shape[1], b.shape[1]
        kernel, across = _kernel(self._backend, "weight_gradient", a.dtype, n, m, 1, out.dtype, flipped)
        matrices = (self._matrix(a), self._matrix(b), self._matrix(out), b"", b"")
        self._launch(kernel, self._num_experts * ceil_div(m, 2 * BOX) * across, matrices, n, independent=independent)
        return out

    def _matrix(self, tensor: Tensor) -> bytes:
        width = tensor.shape[-1]
        return _describe(self._mapped_on, tensor.data_ptr(), tensor.numel() // width, width, width)

    def _launch(
        self,
        kernel: Kernel,
        most_tiles: int,
        matrices: tuple[bytes, ...],
        n: int,
        bias: Tensor | None = None,
        weights: Tensor | None = None,
        saved: Tensor | None = None,
        dots: Tensor | None = None,
        independent: bool = False,
    ) -> None:
        on, plan = self._on, self._plan
        threads, shared, resident = _BLOCKS[self._backend]
        pairs = min(resident * on.multiprocessors // 2, (most_tiles + self._num_experts) // 2)
        pointers = (plan.offsets, plan.busiest, plan.order, plan.tokens, bias, weights, saved, dots)
        kernel(on, 2 * pairs, threads, *matrices, *pointers, self._num_experts, self._size, n, independent, shared=shared)
