"""Launchers for the tensor-core GEMMs of csrc/gemm/. operations.cuh says what each computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hf_moe.kernels.cuda import tiles
from hf_moe.kernels.cuda.generations import GENERATIONS, Generation
from hf_moe.kernels.cuda.projections import Weight
from hf_moe.kernels.cuda.routing import PlanAddresses
from hf_moe.kernels.cuda.tiles import BOX
from hf_moe.kernels.runtime.launch import Buffer, Launches, Making, ceil_div, instance, launch
from hf_moe.kernels.runtime.params import TensorMap

_WINDOW = 2**30
_MOST_OUTPUTS = 3


def saved_width(inner: int, parts: int) -> int:
    """Return how many numbers a row of the saved pre-activation takes."""
    return ceil_div(inner, 32) * 32 * parts


class Tokens(NamedTuple):
    """A matrix in token order, from which a GEMM gathers its rows."""

    of: Buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.of.shape


class Columns(NamedTuple):
    """A range of a matrix's columns, which a GEMM treats as a matrix of its own."""

    of: Buffer
    first: int
    width: int


class Lora(NamedTuple):
    """An adapter's share of a GEMM: `narrow` (R, rank) times `factor` (E, rank, n) is added to the result."""

    narrow: Buffer
    factor: Buffer


Rows = Buffer | Tokens


class Gemms(NamedTuple):
    """Launches the GEMMs over the rows of one plan."""

    generation: Generation
    plan: PlanAddresses

    def linear(
        self,
        x: Rows,
        weight: Weight,
        out: Buffer,
        bias: Buffer | None = None,
        lora: Lora | None = None,
        independent: bool = False,
    ) -> Launches:
        options = (weight.transposed, bias is not None)
        return self._launch("Linear", options, out.shape[1], x, weight, [out], lora, bias=bias, independent=independent)

    def up(
        self,
        x: Rows,
        weight: Weight,
        bias: Buffer | None,
        lora: Lora | None,
        formula: str,
        a: Buffer,
        h: Buffer | None,
    ) -> Launches:
        n, options = a.shape[1], (weight.transposed, bias is not None, formula)
        return self._launch("Up", options, n, x, weight, [a], lora, parts=weight.out_features // n, bias=bias, saved=h)

    def down_gradient(
        self, dy: Rows, weight: Weight, lora: Lora | None, formula: str, h: Buffer, dh: Buffer, scaled: Buffer | None
    ) -> Making[Buffer]:
        """Fill `dh` and `scaled`. Return the partial sums of each row's routing-weight gradient, one for each tile."""
        n = weight.out_features
        out: list[Buffer | Columns] = [
            dh if formula.startswith("Interleaved") else Columns(dh, first, n) for first in range(0, dh.shape[1], n)
        ]
        out += [] if scaled is None else [scaled]
        options = (weight.transposed, formula, scaled is not None)
        tile = self._tile("DownGradient", dy, weight, n, 1)
        dots = dh.new(len(dh), ceil_div(n, tile.n_boxes * BOX), dtype=torch.float32)
        yield from self._launch("DownGradient", options, n, dy, weight, out, lora, saved=h, dots=dots)
        return dots

    def weight_gradient(
        self, x: Rows, y: Buffer, out: Buffer, flipped: bool, bias: Buffer | None = None, independent: bool = False
    ) -> Launches:
        """Fill `out` (E, x's width, y's width), or the reverse if `flipped`, and `bias` with the sums of y's rows.

        If `out` and `bias` hold several results for each expert, each is the sum over one run of its rows.
        """
        if isinstance(x, Buffer) and x.shape[1] % (2 * BOX) and not y.shape[1] % (2 * BOX):
            x, y, flipped = y, x, not flipped  # tiles have one height, but several widths
        options = (out.dtype, flipped, "void" if bias is None else bias.dtype)
        splits = len(out) // self.plan.num_experts
        settings: dict[str, Any] = {"splits": splits, "bias": bias, "independent": independent}
        return self._launch("WeightGradient", options, y.shape[1], x, Weight(y), [out], None, **settings)

    def _tile(self, operation: str, a: Rows, b: Weight, n: int, parts: int) -> tiles.Tile:
        depth = 0 if operation == "WeightGradient" else a.shape[1]
        problem = tiles.Problem(operation, isinstance(a, Tokens), b.format is not None, n, depth, parts)
        return tiles.THIN if problem.is_thin else self.generation.tile(problem)

    def _launch(
        self,
        operation: str,
        options: tuple[object, ...],
        n: int,
        a: Rows,
        b: Weight,
        out: Sequence[Buffer | Columns],
        lora: Lora | None,
        *,
        parts: int = 1,
        splits: int = 1,
        bias: Buffer | None = None,
        saved: Buffer | None = None,
        dots: Buffer | None = None,
        independent: bool = False,
    ) -> Launches:
        (generation, plan), tile = self, self._tile(operation, a, b, n, parts)
        rows, quantized = a.of if isinstance(a, Tokens) else a, b.format is not None
        slices = 0 if lora is None else ceil_div(lora.narrow.shape[1], 16)
        loop = instance("Mainloop", *tile, isinstance(a, Tokens), b.decoder, slices)
        gpu = rows.scratch.gpu
        kernel = generation.kernel(instance(operation, rows.dtype, loop, *options), tile, gpu.shared_bytes)

        # Blocks come in pairs, and each takes tile after tile. Launch no more than there are tiles or multiprocessors.
        if operation == "WeightGradient":
            down = plan.num_experts * splits * ceil_div(a.shape[1], 2 * BOX)
        else:
            down = plan.size // (2 * BOX) + min(plan.num_experts, plan.size)  # at most
        across = ceil_div(n, tile.n_boxes // parts * BOX * kernel.tiles_across)
        pairs = min(gpu.multiprocessors, down * across + plan.num_experts * splits) // 2
        matrix = self._matrix
        return launch(
            generation.header,
            kernel.instance,
            kernel.geometry._replace(blocks=2 * pairs),
            a=matrix(rows),
            b=matrix(None if quantized else b.stored),
            lora_a=matrix(lora and lora.narrow),
            lora_b=matrix(lora and lora.factor),
            out=[matrix(operand) for operand in (*out, *[None] * (_MOST_OUTPUTS - len(out)))],
            quantized=b.quantized_matrix() if quantized else {"codes": None, "scales": None, "height": 0, "width": 0},
            offsets=plan.offsets, busiest=plan.busiest, tokens=plan.tokens, weights=plan.weights,
            bias=bias, saved=saved, dots=dots,
            experts=plan.num_experts, rows=plan.size, n=n, stacked=len(b.stored) > 1, splits=splits,
            independent=independent,
        )  # fmt: skip

    def _matrix(self, operand: Buffer | Columns | None) -> dict[str, Any]:
        """Return the fields of a Matrix. See WINDOW in sm90_ptx.cuh for its tensor map."""
        if operand is None:
            return {"tensor_map": TensorMap(), "data": None, "width": 0, "stride": 0}
        buffer, first, width = operand if isinstance(operand, Columns) else (operand, 0, operand.shape[-1])
        itemsize, stride = buffer.dtype.itemsize, buffer.shape[-1]
        address, row_bytes = buffer.address.ahead(itemsize * first), itemsize * stride
        sizes = (width * itemsize // 2, _WINDOW, buffer.size // stride + 1, _WINDOW + 1)
        strides = (row_bytes, row_bytes, 2**64 // _WINDOW - row_bytes)
        mapped = TensorMap(address, (sizes, strides, (BOX, BOX, 1, 1))) if self.generation.tensor_maps else TensorMap()
        return {"tensor_map": mapped, "data": address, "width": width, "stride": stride}


def grouped_linear(
    x: Buffer, weight: Buffer, bias: Buffer | None, offsets: Buffer, out: Buffer, generation: str
) -> Launches:
    return _over(offsets, x, generation).linear(x, Weight.of(weight), out, bias)


def grouped_weight_gradient(x: Buffer, y: Buffer, offsets: Buffer, out: Buffer, generation: str) -> Launches:
    return _over(offsets, x, generation).weight_gradient(x, y, out, flipped=False)


def dense_linear(
    x: Buffer, weight: Buffer, bias: Buffer | None, narrow: Buffer, factor: Buffer, out: Buffer, generation: str
) -> Launches:
    """Apply one `weight` (1, out, in) to every row, and add `narrow` times `factor` within the same sums."""
    gemms = Gemms(GENERATIONS[generation], PlanAddresses(len(x), num_experts=1, offsets=None))
    return gemms.linear(x, Weight.of(weight), out, bias, Lora(narrow, factor))


def _over(offsets: Buffer, rows: Buffer, generation: str) -> Gemms:
    return Gemms(GENERATIONS[generation], PlanAddresses(len(rows), len(offsets) - 1, offsets.address))
