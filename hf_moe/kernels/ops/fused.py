"""The fused experts under autograd.

Eager code runs routines that it has looked up once, for both directions. Code that torch.compile traces goes through
custom operators, which look their routines up at each call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_moe.gaps import present, spread
from hf_moe.kernels.cuda import ffn, gemm, routing
from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.cuda.operands import Intermediates, Operands, Settings
from hf_moe.kernels.cuda.projections import padded_rank
from hf_moe.kernels.formats import QuantizedWeight
from hf_moe.kernels.ops.autograd import opaque, refuse_second_derivative
from hf_moe.kernels.ops.flattening import (
    SETTINGS_SCHEMA,
    Flat,
    flatten,
    flatten_projection,
    unflatten,
    unflatten_projections,
)
from hf_moe.kernels.ops.recomputation import Results, wanted_results, wanting
from hf_moe.kernels.runtime.interception import current_interceptor
from hf_moe.kernels.runtime.routine import Routine, cached
from hf_moe.kernels.types import Projection, Refetch

Refetches = tuple[Refetch | None, Refetch | None] | None
"""The `refetch` of the up- and of the down-projection, or None if neither has one."""
Run = Callable[[Flat, Refetches], Tensor]
"""Computes the experts' output from flattened operands."""


def without_gradients(settings: Settings, operands: Operands) -> Run:
    """Return a function that runs the forward pass on operands laid out like these, and keeps nothing."""
    if torch.compiler.is_compiling():

        def traced(tensors: Flat, _: Refetches) -> Tensor:
            (y,) = _forward(flatten(*_readable(unflatten(tensors, settings), settings.dtype)), False, *settings)
            return y

        return traced
    routine = _forward_routine(settings, flatten(*operands), saves=False)

    def eager(tensors: Flat, _: Refetches) -> Tensor:
        (y,) = routine(present(tensors))
        return y

    return eager


def with_gradients(settings: Settings, operands: Operands) -> Run:
    """Return a differentiable function for operands laid out like these.

    Autograd keeps x, the `Intermediates` and the weights that are not lent. Under autocast those are the cast weights.
    """
    if torch.compiler.is_compiling():
        return lambda tensors, _: _Traced.apply(settings, *tensors)
    tensors, device = flatten(*operands), operands.x.device
    examples = _readable(unflatten(_on_meta(tensors), settings), settings.dtype)
    wanted, needs_x = _wanted(tensors), _needs_x(operands.up)
    intermediates = _empty_intermediates(examples, settings)
    dy, x = torch.empty_like(examples.x), examples.x if needs_x else None
    backward = _backward_routine(device, settings, dy, intermediates, x, examples.up, examples.down, wanted)
    forward = _forward_routine(settings, tensors, saves=True)
    passes = _Passes(
        settings=settings,
        forward=forward,
        backward=backward,
        conforms=forward.conforms(present(tensors)),
        needs_x=needs_x,
        given=[tensor is not None for tensor in tensors],
        computed=[tensor is not None for tensor in intermediates],
        wanted=wanted,
    )
    return lambda tensors, refetches: _Eager.apply(passes, refetches, *tensors)


def with_recomputation(settings: Settings) -> Run:
    """Return a differentiable function that keeps only its operands, and computes the `Intermediates` again."""
    return lambda tensors, refetches: _Recomputed.apply(settings, refetches, *tensors)


class _Passes(NamedTuple):
    """All that eager code works out in advance for one layout of the operands."""

    settings: Settings
    forward: Routine
    backward: Routine
    conforms: bool
    """Whether the kernels can read the operands as they are, with no cast or copy."""
    needs_x: bool
    given: list[bool]
    """Which of the flattened operands are present."""
    computed: list[bool]
    """Which of the `Intermediates` are present."""
    wanted: list[int]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, refetches: Refetches, x: Tensor, *others: Any) -> Tensor:
        readable: Flat = (x, *others)
        if not passes.conforms:
            readable = spread(passes.forward.conform(present(readable)), passes.given)
        y, *results = passes.forward.run(present(readable))

        _x, _index, _weights, *projections = readable
        projections = _without_lent_weights(projections, refetches, passes.settings)
        ctx.save_for_backward(*spread(results, passes.computed), x if passes.needs_x else None, *projections)
        ctx.passes, ctx.refetches = passes, refetches
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        passes = ctx.passes
        intermediates, x, projections = _saved(ctx, passes.settings)
        gradients = passes.backward(present((dy, *intermediates, x, *projections)))
        return None, None, *spread(gradients, passes.wanted)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Any) -> Tensor:
        operands = unflatten(tensors, settings)
        readable = _readable(operands, settings.dtype)
        y, plan, h, *narrow = _forward(flatten(*readable), True, *settings)
        up_narrow, down_narrow = spread(narrow, [readable.up.adapter is not None, readable.down.adapter is not None])

        x = readable.x if _needs_x(operands.up) else None
        projections = [*flatten_projection(readable.up), *flatten_projection(readable.down)]
        ctx.save_for_backward(plan, h, up_narrow, down_narrow, x, *projections)
        ctx.settings, ctx.refetches, ctx.wanted = settings, None, _wanted(tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        intermediates, x, projections = _saved(ctx, ctx.settings)
        gradients = _backward(dy.contiguous(), [*intermediates], x, projections, ctx.wanted, *ctx.settings)
        return None, *spread(gradients, ctx.wanted)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, refetches: Refetches, *tensors: Any) -> Tensor:
        x, index, weights, *projections = readable = flatten(*_readable(unflatten(tensors, settings), settings.dtype))
        (y,) = _forward(readable, False, *settings)
        ctx.save_for_backward(x, index, weights, *_without_lent_weights(projections, refetches, settings))
        ctx.settings, ctx.refetches, ctx.wanted = settings, refetches, _wanted(tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling():
            refuse_second_derivative()
        x, index, weights, *projections = ctx.saved_tensors
        tensors = [x, index, weights, *_with_lent_weights(projections, ctx.refetches, ctx.settings)]
        gradients = _recomputed_backward(dy.contiguous(), tensors, ctx.wanted, *ctx.settings)
        return None, None, *spread(gradients, ctx.wanted)


def _without_lent_weights(projections: list[Any], refetches: Refetches, settings: Settings) -> list[Any]:
    """Return the flattened projections with None in place of each weight that the backward pass will fetch again."""
    if refetches is None:
        return projections
    kept: list[Any] = []
    absent: Any = None
    for projection, refetch in zip(unflatten_projections(projections, settings), refetches, strict=True):
        weight = projection.weight if refetch is None else absent
        kept += flatten_projection(Projection(weight, projection.bias, projection.adapter))
    return kept


def _saved(ctx: Any, settings: Settings) -> tuple[Intermediates, Tensor | None, list[Any]]:
    """Return what the forward pass saved. The flattened projections are complete, with lent weights fetched again."""
    plan, h, up_narrow, down_narrow, x, *projections = ctx.saved_tensors
    return Intermediates(plan, h, up_narrow, down_narrow), x, _with_lent_weights(projections, ctx.refetches, settings)


def _with_lent_weights(projections: list[Any], refetches: Refetches, settings: Settings) -> list[Any]:
    """Undo `_without_lent_weights`, by fetching those weights again."""
    if refetches is None:
        return projections
    complete: list[Any] = []
    for projection, refetch in zip(unflatten_projections(projections, settings), refetches, strict=True):
        weight = projection.weight if refetch is None else _readable_weight(refetch(), settings.dtype)
        complete += flatten_projection(Projection(weight, projection.bias, projection.adapter))
    return complete


def _wanted(tensors: Flat) -> list[int]:
    """Return the bytes per element of each tensor that needs a gradient, and 0 for the others."""
    return [t.dtype.itemsize if t is not None and t.requires_grad else 0 for t in tensors]


def _needs_x(up: Projection) -> bool:
    """Only the gradients of the up-projection's weight and of its adapter's A are computed from x."""
    trains_weight = isinstance(up.weight, Tensor) and up.weight.requires_grad
    return trains_weight or (up.adapter is not None and up.adapter.a.requires_grad)


def _on_meta(tensors: Flat) -> list[Any]:
    """Return examples of these tensors, which have their layouts but no memory."""
    return [t if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors]


def _readable(operands: Operands, dtype: torch.dtype) -> Operands:
    """Return the operands in the dtypes and layouts that the kernels read."""
    x, index, weights, up, down = operands
    x, index, weights = x.contiguous(), index.contiguous(), weights.float().contiguous()
    return Operands(x, index, weights, _readable_projection(up, dtype), _readable_projection(down, dtype))


def _readable_projection(projection: Projection, dtype: torch.dtype) -> Projection:
    bias = None if projection.bias is None else projection.bias.to(dtype).contiguous()
    return Projection(_readable_weight(projection.weight, dtype), bias, projection.adapter)


def _readable_weight(weight: Any, dtype: torch.dtype) -> Any:
    """A plain weight keeps its layout if it or its transpose is contiguous, since the GEMMs read both."""
    if isinstance(weight, QuantizedWeight):
        return QuantizedWeight(weight.format, weight.codes.contiguous(), weight.scales.contiguous())
    if weight.dtype != dtype:
        weight = weight.to(dtype)
    return weight if weight.is_contiguous() or weight.mT.is_contiguous() else weight.contiguous()


def _gatherable(tokens: Tensor, up: Projection, down: Projection, settings: Settings) -> Tensor:
    """Cast x or dy if a GEMM is to gather it. The copy into sorted rows casts on its way, but such a GEMM cannot.

    Where only x would be gathered, gathering gains less than the cast costs, so the rule for dy decides for both.
    """
    _, wide, hidden = up.weight.shape
    adapted = up.adapter is not None or down.adapter is not None
    return tokens.to(settings.dtype) if adapted or GENERATIONS[settings.generation].gathers_dy(wide, hidden) else tokens


def _forward_routine(settings: Settings, tensors: Flat, *, saves: bool, finishes: bool = True) -> Routine:
    """Its results are the output if it `finishes`, and the `Intermediates` if it `saves`."""
    x, index, weights, up, down = examples = _readable(unflatten(_on_meta(tensors), settings), settings.dtype)
    operands = Operands(_gatherable(x, up, down, settings), index, weights, up, down)
    results = (
        torch.empty_like(x) if finishes else None,
        _empty_intermediates(examples, settings) if saves else Intermediates(),
    )
    return Routine(unflatten(tensors, settings).x.device, ffn.forward, (settings, operands), results)


def _backward_routine(
    device: torch.device,
    settings: Settings,
    dy: Tensor,
    intermediates: Intermediates,
    x: Tensor | None,
    up: Projection,
    down: Projection,
    wanted: Sequence[int],
) -> Routine:
    """Its results are the `wanted` gradients."""
    gradients = _empty_gradients(dy, [*flatten_projection(up), *flatten_projection(down)], wanted, settings)
    x = None if x is None else _gatherable(x, up, down, settings)
    arguments = settings, _gatherable(dy, up, down, settings), intermediates, x, up, down
    return Routine(device, ffn.backward, arguments, [unflatten(gradients, settings)])


def _empty_intermediates(operands: Operands, settings: Settings) -> Intermediates:
    x, index, _, up, down = operands
    rows, wide, inner = index.numel(), up.weight.shape[1], down.weight.shape[2]
    h = x.new_empty((rows, gemm.saved_width(inner, wide // inner)), dtype=settings.dtype)
    up_narrow, down_narrow = (
        None if adapter is None else h.new_empty((rows, padded_rank(adapter.a.shape[1])))
        for adapter in (up.adapter, down.adapter)
    )
    return Intermediates(routing.empty_plan(index, down.num_experts), h, up_narrow, down_narrow)


def _empty_gradients(dy: Tensor, projections: Flat, wanted: Sequence[int], settings: Settings) -> list[Tensor | None]:
    """Allocate the flattened gradients. Each is laid out as its tensor is, so that autograd need not copy it."""
    x_wanted, _, weights_wanted, *projections_wanted = wanted
    return [
        torch.empty_like(dy) if x_wanted else None,
        None,
        dy.new_empty((dy.shape[0], settings.top_k), dtype=torch.float32) if weights_wanted else None,
        *[
            torch.empty_like(tensor, dtype=torch.float32 if itemsize == 4 else tensor.dtype) if itemsize else None
            for tensor, itemsize in zip(projections, projections_wanted, strict=True)
        ],
    ]


def _launch_forward(tensors: Flat, saves: bool, *fields: Any) -> list[Tensor]:
    settings, wanted = Settings(*fields), wanted_results() if saves else Results.OUTPUT
    finishes, keeps = Results.OUTPUT in wanted, Results.INTERMEDIATES in wanted
    make = partial(_forward_routine, settings, tensors, saves=keeps, finishes=finishes)
    results = cached((ffn.forward, settings, keeps, finishes), tensors, make)(present(tensors), current_interceptor())
    if saves and not keeps:
        return [*results, *present(_empty_intermediates(unflatten(tensors, settings), settings))]
    return results if finishes else [torch.empty_like(unflatten(tensors, settings).x), *results]


def _forward_shapes(tensors: Flat, saves: bool, *fields: Any) -> list[Tensor]:
    operands = unflatten(tensors, settings := Settings(*fields))
    return present([torch.empty_like(operands.x), *(_empty_intermediates(operands, settings) if saves else ())])


def _launch_backward(
    dy: Tensor, intermediates: Flat, x: Tensor | None, projections: Flat, wanted: Sequence[int], *fields: Any
) -> list[Tensor]:
    settings, tensors = Settings(*fields), (dy, *intermediates, x, *projections)

    def make() -> Routine:
        (like_dy, like_x), (up, down) = _on_meta((dy, x)), unflatten_projections(_on_meta(projections), settings)
        saved = Intermediates(*intermediates)
        return _backward_routine(dy.device, settings, like_dy, saved, like_x, up, down, wanted)

    return cached((ffn.backward, settings, *wanted), tensors, make)(present(tensors), current_interceptor())


def _backward_shapes(
    dy: Tensor, intermediates: Flat, x: Tensor | None, projections: Flat, wanted: Sequence[int], *fields: Any
) -> list[Tensor]:
    return present(_empty_gradients(dy, projections, wanted, Settings(*fields)))


def _launch_recomputed_backward(dy: Tensor, tensors: Flat, wanted: Sequence[int], *fields: Any) -> list[Tensor]:
    """As one operator, the two passes stay together. A compiler could otherwise hold every piece's intermediates."""
    x, _, _, up, down = unflatten(tensors, Settings(*fields))
    with wanting(Results.INTERMEDIATES):
        _, plan, h, *narrow = _launch_forward(tensors, True, *fields)
    intermediates = [plan, h, *spread(narrow, [up.adapter is not None, down.adapter is not None])]
    return _launch_backward(dy, intermediates, x, [*flatten_projection(up), *flatten_projection(down)], wanted, *fields)


def _recomputed_backward_shapes(dy: Tensor, tensors: Flat, wanted: Sequence[int], *fields: Any) -> list[Tensor]:
    _x, _index, _weights, *projections = tensors
    return present(_empty_gradients(dy, projections, wanted, Settings(*fields)))


_forward = opaque(
    "ffn", _launch_forward, _forward_shapes, f"(Tensor?[] tensors, bool saves, {SETTINGS_SCHEMA}) -> Tensor[]"
)
_backward = opaque(
    "ffn_backward",
    _launch_backward,
    _backward_shapes,
    "(Tensor dy, Tensor?[] intermediates, Tensor? x, Tensor?[] projections, SymInt[] wanted, "
    f"{SETTINGS_SCHEMA}) -> Tensor[]",
)
_recomputed_backward = opaque(
    "ffn_recomputed_backward",
    _launch_recomputed_backward,
    _recomputed_backward_shapes,
    f"(Tensor dy, Tensor?[] tensors, SymInt[] wanted, {SETTINGS_SCHEMA}) -> Tensor[]",
)
