"""Launchers for the tensor-core GEMMs of csrc/gemm/. operations.cuh says what each computes."""

from functools import cache
from itertools import chain
from typing import NamedTuple

import torch

from hf_moe.kernels.cuda import tiles
from hf_moe.kernels.cuda.launch import C_ACTIVATIONS, Buffer, Kernel, Launches, ceil_div, instance
from hf_moe.kernels.cuda.program import TensorMap
from hf_moe.kernels.cuda.routing import PlanAddresses
from hf_moe.kernels.cuda.tiles import BOX

_WINDOW = 2**30
_LAYOUT = "128sPii48x" * 5 + "8P5i44x"
_NO_MATRIX = (b"", None, 0, 0)
_TEMPLATES = {"linear": "Linear", "up": "Up", "down_gradient": "DownGradient", "weight_gradient": "WeightGradient"}
# Threads, bytes of shared memory, blocks to a multiprocessor, and blocks to a cluster.
_BLOCKS = {"sm90": (384, 28 * 8192 + 128, 1, 2), "sm80": (128, 12 * 8192, 2, 1)}


def saved_width(inner: int, parts: int) -> int:
    """How many numbers a row of the saved pre-activation takes."""
    return ceil_div(inner, 32) * 32 * parts


def dot_parts(inner: int) -> int:
    """In how many parts `down_gradient` leaves each row's dot product."""
    return ceil_div(inner, tiles.ALTERNATE_128.pieces * BOX)


class Columns(NamedTuple):
    """A strip of a matrix, as a matrix."""

    of: Buffer
    first: int
    width: int


class Gemms:
    """The GEMMs over one plan of `size` rows. If `gathered`, x and dy come in token order, and otherwise sorted.

    A GEMM marked `independent` uses nothing that the launch before it writes, and may start before that one ends.
    """

    def __init__(self, backend: str, plan: PlanAddresses, size: int, num_experts: int, gathered: bool = False) -> None:
        self._backend, self._plan, self._size, self._num_experts = backend, plan, size, num_experts
        self._gathered = gathered

    def linear(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, out: Buffer, transposed: bool, independent: bool = False
    ) -> Launches:
        """`x` is always sorted. `weight` is (E, n, depth), or (E, depth, n) if `transposed`."""
        options = (transposed, bias is not None)
        return self._launch("linear", options, out.shape[1], x, weight, out, bias=bias, independent=independent)

    def up(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, activation: str, a: Buffer, h: Buffer | None
    ) -> Launches:
        n = a.shape[1]
        parts = weight.shape[1] // n
        options = (C_ACTIVATIONS[activation], parts, bias is not None)
        return self._launch("up", options, n, x, weight, a, parts=parts, bias=bias, saved=h)

    def down_gradient(
        self,
        dy: Buffer,
        weight: Buffer,
        h: Buffer,
        weights: Buffer,
        activation: str,
        scaled: Buffer,
        dh: Buffer,
        dots: Buffer,
    ) -> Launches:
        n = weight.shape[2]
        options = (C_ACTIVATIONS[activation], dh.shape[1] // n)
        halves = [Columns(dh, first, n) for first in range(0, dh.shape[1], n)]
        return self._launch(
            "down_gradient", options, n, dy, weight, scaled, *halves, weights=weights, saved=h, dots=dots
        )

    def weight_gradient(self, x: Buffer, y: Buffer, out: Buffer, flipped: bool, independent: bool = False) -> Launches:
        """`y` is always sorted. `out` is (E, x's width, y's width), or the reverse if `flipped`.

        If `out` has several results for each expert, each gets the sum over one run of its rows.
        """
        if not self._gathered and x.shape[1] % (2 * BOX) and not y.shape[1] % (2 * BOX):
            x, y, flipped = y, x, not flipped  # tiles have one height, but several widths
        return self._launch(
            "weight_gradient",
            (out.dtype, flipped),
            y.shape[1],
            x,
            y,
            out,
            splits=len(out) // self._num_experts,
            independent=independent,
        )

    def _launch(
        self,
        operation: str,
        options: tuple[object, ...],
        n: int,
        a: Buffer,
        *others: Buffer | Columns,
        parts: int = 1,
        splits: int = 1,
        bias: Buffer | None = None,
        weights: Buffer | None = None,
        saved: Buffer | None = None,
        dots: Buffer | None = None,
        independent: bool = False,
    ) -> Launches:
        on, backend, plan, size, experts = a.gpu, self._backend, self._plan, self._size, self._num_experts
        if operation == "weight_gradient":
            depth, down = 0, experts * splits * ceil_div(a.shape[1], 2 * BOX)
        else:
            depth, down = a.shape[1], size // (2 * BOX) + min(experts, size)  # at most
        gathered = self._gathered and operation != "linear"
        tile = tiles.choose(backend, operation, gathered, n, depth, parts)
        threads, shared, resident, _ = _BLOCKS[backend]
        pairs = (
            min(resident * on.multiprocessors, down * ceil_div(n, tile.pieces // parts * BOX) + experts * splits) // 2
        )

        matrices = [_matrix(operand, mapped=backend == "sm90") for operand in (a, *others)]
        pointers = (plan.offsets, plan.busiest, plan.order, plan.tokens, bias, weights, saved, dots)
        fields = (
            *chain(*matrices),
            *_NO_MATRIX * (5 - len(matrices)),
            *pointers,
            experts,
            size,
            n,
            splits,
            independent,
        )
        return _kernel(backend, operation, a.dtype, tile, gathered, options)(
            on, 2 * pairs, threads, *fields, shared=shared
        )


def grouped_linear(
    x: Buffer, weight: Buffer, bias: Buffer | None, offsets: Buffer, out: Buffer, transposed: bool, backend: str
) -> Launches:
    return _over(offsets, x, backend).linear(x, weight, bias, out, transposed)


def grouped_weight_gradient(x: Buffer, y: Buffer, offsets: Buffer, out: Buffer, backend: str) -> Launches:
    return _over(offsets, x, backend).weight_gradient(x, y, out, flipped=False)


def _over(offsets: Buffer, rows: Buffer, backend: str) -> Gemms:
    return Gemms(backend, PlanAddresses(offsets.address), len(rows), len(offsets) - 1)


@cache
def _kernel(
    backend: str, operation: str, dtype: torch.dtype, tile: tiles.Tile, gathered: bool, options: tuple[object, ...]
) -> Kernel:
    kernel = instance(
        backend.title(), instance(_TEMPLATES[operation], dtype, instance("Tiling", *tile, gathered), *options)
    )
    return Kernel(f"{operation}_{backend}", f"gemm/{backend}.cuh", kernel, _LAYOUT, _BLOCKS[backend][3])


def _matrix(operand: Buffer | Columns, mapped: bool) -> tuple[object, ...]:
    """The fields of a Matrix. See WINDOW in sm90_ptx.cuh for its tensor map."""
    whole, first, width = operand if isinstance(operand, Columns) else (operand, 0, operand.shape[-1])
    address, stride = whole.address.ahead(2 * first), whole.shape[-1]
    sizes = (width, _WINDOW, whole.size // stride + 1, _WINDOW + 1)
    strides = (2 * stride, 2 * stride, 2**64 // _WINDOW - 2 * stride)
    return TensorMap(address, (sizes, strides, (BOX, BOX, 1, 1))) if mapped else b"", address, width, stride
