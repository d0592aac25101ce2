"""The fused experts as sequences of launches. csrc/gemm/operations.cuh has the algebra.

Weights and biases come in the 16-bit dtype of the products, or packed. So do x and dy if they are to be gathered.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from hf_moe.kernels.cuda import projections, routing, rows, tiles
from hf_moe.kernels.cuda.gemm import Gemms, Lora, Rows, Tokens
from hf_moe.kernels.cuda.projections import Factor, Parts, Weight, count_experts
from hf_moe.kernels.cuda.routing import PlanAddresses
from hf_moe.kernels.runtime.launch import Buffer, Launches, Making, side_by_side


class Settings(NamedTuple):
    formula: str
    dtype: torch.dtype
    backend: str
    top_k: int
    up_scale: float
    down_scale: float


def forward(
    settings: Settings,
    x: Buffer,
    index: Buffer,
    weights: Buffer,
    parts: list[Any],
    out: Buffer | None,
    flat_plan: Buffer | None,
    h: Buffer | None,
    x_narrow: Buffer | None,
    a_narrow: Buffer | None,
    up_expanded: Buffer | None,
    down_expanded: Buffer | None,
) -> Launches:
    """Fills those results that are given: `out`, and for backward the plan, the pre-activation, x Aᵀ of each adapter,
    and each packed weight in 16 bits."""
    up, down, size = Parts(*parts[:5]), Parts(*parts[5:]), index.size
    num_experts = count_experts(parts)
    if flat_plan is None:
        flat_plan = x.new(routing.plan_length(size, num_experts), dtype=torch.int32)
    layer = _Layer(settings, PlanAddresses.of(flat_plan, size), up, down)
    a, y = layer.new_rows(down.weight.mT.out_features), layer.new_rows(x.shape[1])

    yield from routing.rank("Sort", index, weights, flat_plan, num_experts)
    yield from layer.compact_factors()
    x_rows = yield from layer.rows_of(x, y, is_x=True)  # a copy lies where the results will, and serves before them
    lora = yield from layer.lora(x_rows, layer.up_factors, x_narrow)
    weight = yield from layer.readable(up.weight, up_expanded)
    yield from layer.gemms.up(x_rows, weight, up.bias, lora, settings.formula, a, h)
    lora = yield from layer.lora(a, layer.down_factors, a_narrow)
    if out is not None:
        weight = yield from layer.readable(down.weight, down_expanded)
        yield from layer.gemms.linear(a, weight, y, down.bias, lora)
        yield from rows.gather(y, layer.plan.rows, weights, settings.top_k, out)


def backward(
    settings: Settings,
    dy: Buffer,
    x: Any,
    parts: list[Any],
    flat_plan: Buffer,
    h: Buffer,
    x_narrow: Any,
    a_narrow: Any,
    up_expanded: Buffer | None,
    down_expanded: Buffer | None,
    dx: Buffer | None,
    _d_index: None,
    d_weights: Buffer | None,
    *d_parts: Any,
) -> Launches:
    """Fills the gradients that are given. Only those of up need `x`."""
    up, down, d_up, d_down = (Parts(*five) for both in (parts, d_parts) for five in (both[:5], both[5:]))
    up, down = up.read_from(up_expanded), down.read_from(down_expanded)
    layer = _Layer(settings, PlanAddresses.of(flat_plan, len(h)), up, down)
    gemms, plan, hidden = layer.gemms, layer.plan, dy.shape[1]
    gradients = _WeightGradients(gemms)
    dh = layer.new_rows(up.weight.out_features)
    scaled: Any = None if d_down.stored is None and d_down.a is None else layer.new_rows(down.weight.mT.out_features)

    yield from layer.compact_factors()
    dy_rows = yield from layer.rows_of(dy, is_x=False)
    x_rows = Tokens(x) if d_up.stored is None else (yield from layer.rows_of(x, is_x=True))
    if d_down.b is not None:
        yield from rows.scale(a_narrow, plan, a_narrow := a_narrow.new(*a_narrow.shape))
    lora: Any = yield from layer.lora(dy_rows, layer.down_factors[::-1])
    weight = yield from layer.readable(down.weight.mT)
    dots = yield from gemms.down_gradient(dy_rows, weight, lora, settings.formula, h, dh, scaled)

    thin = []
    if d_down.a is not None:
        thin.append(gradients.of_factor(scaled, lora.narrow, d_down.a))
    if d_down.b is not None:
        thin.append(gradients.of_factor(Tokens(dy), a_narrow, d_down.b.mT, settings.down_scale))
    if d_up.b is not None:
        thin.append(gradients.of_factor(dh, x_narrow, d_up.b.mT, settings.up_scale))
    lora = yield from layer.lora(dh, layer.up_factors[::-1], beside=thin)

    last = []  # under uneven loads a weight's gradient ends raggedly, so the larger goes first and the rest fill in
    with_bias = d_up.stored is not None and tiles.sums_bias(settings.backend, hidden)
    if d_up.stored is not None:
        last.append(gradients.of_weight(x_rows, dh, d_up.weight.mT, d_up.bias if with_bias else None))
    if dx is not None:
        weight = yield from layer.readable(up.weight.mT)
        dx_rows = dy_rows if isinstance(dy_rows, Buffer) and d_down.stored is None else layer.new_rows(hidden)
        last.append(partial(gemms.linear, dh, weight, dx_rows, None, lora))
    if d_down.stored is not None:
        last.append(gradients.of_weight(dy_rows, scaled, d_down.weight))
    if d_up.a is not None:
        last.append(gradients.of_factor(x_rows, lora.narrow, d_up.a))
    if d_up.bias is not None and not with_bias:
        last.append(gradients.of_bias(dh, d_up.bias))
    if d_down.bias is not None:
        last.append(gradients.of_bias(dy, d_down.bias, routed=True))
    if d_weights is not None:
        last.append(partial(rows.routing_gradient, dots, plan, dy, down.bias, d_weights))
    yield from side_by_side(last)

    yield from gradients.finish()
    if dx is not None:
        yield from rows.gather(dx_rows, plan.rows, None, settings.top_k, dx)


class _Layer:
    """The steps that both directions take."""

    def __init__(self, settings: Settings, plan: PlanAddresses, up: Parts, down: Parts) -> None:
        self.plan, self.gemms = plan, Gemms(settings.backend, plan)
        self._settings, self._scratch = settings, up.stored.scratch
        self.up_factors = self._factors(up, settings.up_scale)
        self.down_factors = self._factors(down, settings.down_scale)
        self._packed = [math.prod(parts.weight.stored_shape) for parts in (up, down) if parts.scales is not None]
        self._decodes = bool(self._packed) and tiles.decodes(settings.backend, plan.size, plan.num_experts)
        self._wide = up.weight.out_features

    @cached_property
    def _room(self) -> Buffer:
        return self._scratch.new((max(self._packed),), self._settings.dtype)

    def _factors(self, parts: Parts, scale: float) -> tuple[Factor, ...]:
        if parts.a is None or parts.b is None:
            return ()
        return Factor.of(parts.a, self._settings.dtype), Factor.of(parts.b.mT, self._settings.dtype, scale)

    def new_rows(self, width: int) -> Buffer:
        return self._scratch.new((self.plan.size, width), self._settings.dtype)

    def compact_factors(self) -> Launches:
        return projections.compact(self.up_factors + self.down_factors, self._settings.dtype)

    def rows_of(self, tokens: Buffer, room: Buffer | None = None, *, is_x: bool) -> Making[Rows]:
        """The tokens as the GEMMs should take them: as they are, or copied to their sorted rows, which also casts."""
        backend, hidden = self._settings.backend, tokens.shape[1]
        ready = tokens.dtype == self._settings.dtype and not self._decodes
        if ready and tiles.gathers(backend, self._wide, hidden, is_x=is_x):
            return Tokens(tokens)
        room = self.new_rows(hidden) if room is None else room
        yield from rows.scatter(tokens, self.plan.rows, self._settings.top_k, room)
        return room

    def readable(self, weight: Weight, room: Buffer | None = None) -> Making[Weight]:
        """The weight as the next GEMM should take it. Those that are expanded take turns in one room, by default."""
        if weight.scales is None or self._decodes:
            return weight
        return (yield from projections.expand(weight, self._room if room is None else room))

    def lora(
        self,
        x: Rows,
        factors: tuple[Factor, ...],
        narrow: Buffer | None = None,
        beside: list[Callable[..., Launches]] | None = None,
    ) -> Making[Lora | None]:
        """Apply the first factor, side by side with any other GEMMs. The second is left to the GEMM that follows."""
        gemms, lora = list(beside or ()), None
        if factors:
            first, second = (factor.compact for factor in factors)
            lora = Lora(self.new_rows(first.shape[1]) if narrow is None else narrow, second)
            gemms.append(partial(self.gemms.linear, x, Weight(first), lora.narrow))
        yield from side_by_side(gemms)
        return lora


class _WeightGradients:
    """Makes the launches that sum over rows, and keeps what is left to do after them."""

    def __init__(self, gemms: Gemms) -> None:
        self._gemms = gemms
        self._split: list[tuple[Buffer, Buffer]] = []
        self._factors: list[Factor] = []

    def of_weight(self, x: Rows, y: Buffer, out: Weight, bias: Buffer | None = None) -> Callable[..., Launches]:
        """`out` = xᵀ y, and `bias` = the sum of y."""
        splits = tiles.splits(*out.stored.shape)
        results, sums = self._room(out.stored, splits), None if bias is None else self._room(bias, splits)
        return partial(self._gemms.weight_gradient, x, y, results, out.transposed, sums)

    def of_bias(self, y: Buffer, out: Buffer, routed: bool = False) -> Callable[..., Launches]:
        return partial(rows.sum_rows, y, self._gemms.plan, self._room(out, rows.splits_of_sums(out)), routed)

    def of_factor(self, x: Rows, narrow: Buffer, out: Buffer, scale: float = 1.0) -> Callable[..., Launches]:
        """`out` = `scale` narrowᵀ x."""
        self._factors.append(factor := Factor.of(out, torch.float32, scale, tiles.splits(*out.shape)))
        return partial(self._gemms.weight_gradient, x, narrow, factor.compact, True)

    def finish(self) -> Launches:
        for results, out in self._split:
            yield from rows.sum_splits(results, out)
        yield from projections.spread_gradients(self._factors)

    def _room(self, out: Buffer, splits: int) -> Buffer:
        self._split.append((results := rows.room_for_splits(out, splits), out))
        return results
