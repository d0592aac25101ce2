"""The cross-entropy of a head's logits, which are computed only for labelled positions and a chunk at a time."""

from collections.abc import Callable
from functools import cache, partial
from itertools import compress, pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hf_moe.compat.autograd import saved_tensors_are_hooked
from hf_moe.compat.compiler import inductor, let_vary
from hf_moe.gaps import present, spread
from hf_moe.kernels import loss
from hf_moe.kernels.runtime.launch import ceil_div
from hf_moe.kernels.triton_support import uses_triton
from hf_moe.prepare.losses.steps import Step, after, as_scoring
from hf_moe.prepare.rounding import power_of_two_within, round_up

LEAST_CHUNK = 2**24
"""A chunk may always hold this many logits, so a batch with no more than that is not split."""
CHUNKS = 8
"""A chunk may hold one in this many of the batch's positions, up to `LARGEST_CHUNK` logits."""
LARGEST_CHUNK = 2**29
LENGTHS = 4
"""cuBLAS may take milliseconds to plan a product of a new size, so chunks should have few different lengths. Their
lengths are multiples of a power of two that fits at least this many times into the longest chunk allowed."""
LEAST_ROWS = 8
"""Unlabelled positions fill a chunk up to this length, because torch.compile treats lengths 0 and 1 specially."""


class HeadCall(NamedTuple):
    """One call of a head. Its operands have one dtype, and `weight` was cast to that from the head's `parameter`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    parameter: Tensor
    compiled: bool

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.x, self.weight, self.bias


class Labels(NamedTuple):
    """The `target` class of each position, of which `labelled` are not `ignore_index`. Those come first in `order`."""

    target: Tensor
    ignore_index: int
    labelled: int
    order: Tensor


def cross_entropy(call: HeadCall, steps: tuple[Step, ...], labels: Labels, reduction: str) -> Tensor:
    """Return the cross-entropy of the logits that a head's `call` and then the `steps` would give."""
    (x, weight, bias), (classes, width) = call.operands, call.weight.shape
    x, target, positions = x.flatten(0, -2), labels.target, len(labels.target)
    most_rows = rows_of_a_chunk(positions, classes)
    if call.compiled and weight.requires_grad:  # each chunk adds to the weight's gradient, so should be no smaller
        most_rows = max(most_rows, width)
    unit = power_of_two_within(most_rows // LENGTHS)
    rows = round_up(max(labels.labelled, LEAST_ROWS), unit)  # Unlabelled positions fill them up.
    kept = labels.order[:rows]
    if spare := -classes % 8:  # cuBLAS's fast kernels need each row of logits to start on 16 bytes
        weight = functional.pad(weight, (0, 0, 0, spare))
        bias = None if bias is None else functional.pad(bias, (0, spare))
    slices = _even_slices(len(kept), most_rows, unit)
    chunks = _Chunks(slices, steps, classes, target[kept], labels.ignore_index, call.compiled)
    operands = x.index_select(0, kept), weight, bias

    if reduction == "none":
        losses = chunks.losses_by_row(*operands)
        return losses.new_zeros(positions).index_copy(0, kept, losses)
    trains = torch.is_grad_enabled() and any(operand.requires_grad for operand in present(operands))
    # float16's gradients need the loss's scale to stay in range, and hooks would offload each chunk's logits.
    if not trains or weight.dtype == torch.float16 or saved_tensors_are_hooked():
        total = chunks.losses_by_row(*operands).sum()
    else:
        total = _SumWithGradients.apply(chunks, call.parameter, *operands)
    # With no label at all the mean is NaN, as torch's is, and the gradient is zero.
    return total if reduction == "sum" else total / labels.labelled if labels.labelled else total + torch.nan


def rows_of_a_chunk(positions: int, classes: int) -> int:
    """Return how many of a batch's `positions` one chunk of logits may hold."""
    return max(min(ceil_div(positions, CHUNKS), LARGEST_CHUNK // classes), LEAST_CHUNK // classes, 1)


def _even_slices(rows: int, most_rows: int, unit: int) -> list[slice]:
    """Divide `rows` into the fewest slices of at most `most_rows`, as evenly as can be at multiples of `unit`."""
    units = ceil_div(rows, unit)
    count = ceil_div(units, most_rows // unit)
    return [*starmap(slice, pairwise(unit * (part * units // count) for part in range(count + 1)))]


def all_logits(steps: tuple[Step, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the logits of every position at once."""
    return after(steps, linear(x, weight, bias))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the head in its operands' dtype, although the loss may be taken under another autocast."""
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x, weight, bias)


class _Chunks(NamedTuple):
    """A loss over the rows of `target`, which are taken one of the `slices` at a time."""

    slices: list[slice]
    steps: tuple[Step, ...]
    classes: int
    target: Tensor
    ignore_index: int
    compiled: bool

    def losses_by_row(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return each row's loss. The backward pass computes the logits again."""

        def losses(part: Tensor, target: Tensor) -> Tensor:
            return self._losses(linear(part, weight, bias), target)

        def checkpointed(part: Tensor, target: Tensor) -> Tensor:
            return checkpoint(losses, part, target, use_reentrant=False, preserve_rng_state=False)

        starts = [rows.start for rows in self.slices[1:]]
        parts = x.tensor_split(starts), self.target.tensor_split(starts)
        return torch.cat([*map(checkpointed if torch.is_grad_enabled() else losses, *parts)])

    def sum_with_gradients(self, gradients: list[Any], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the sum of the losses, and write its gradients for `x`, `weight` and `bias` to those not None."""
        (dx, d_weight, d_bias), losses = gradients, []
        for rows in self.slices:
            row_losses, d_logits = self._losses_and_gradient(linear(x[rows], weight, bias), self.target[rows])
            losses.append(row_losses)
            if dx is not None:
                torch.mm(d_logits, weight, out=dx[rows])
            if d_weight is not None:
                d_weight.addmm_(d_logits.T, x[rows], beta=int(rows.start > 0))
            if d_bias is not None:
                d_bias.addmv_(d_logits.T, d_logits.new_ones(len(d_logits)), beta=int(rows.start > 0))
            del d_logits  # before the next chunk's logits are allocated
        return torch.cat(losses).sum()

    def _losses_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the gradient of their sum, which may have taken the place of the `logits`."""
        if uses_triton(logits) and (scoring := as_scoring(self.steps, logits.dtype)) is not None:
            return loss.replace_by_gradient(logits, self.classes, target, self.ignore_index, scoring), logits
        with torch.enable_grad():
            losses = self._losses(logits.requires_grad_(), target)
            return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]

    def _losses(self, logits: Tensor, target: Tensor) -> Tensor:
        if not self.compiled:
            return _losses(self.steps, self.classes, self.ignore_index, logits, target)
        target = target.clone()  # the compiled code would guard on where a slice starts, and on its base's length
        for rows in (logits, target):  # so that one compilation serves chunks of every length
            let_vary(rows, [0])
        return _compile(_losses)(self.steps, self.classes, self.ignore_index, logits, target)


class _SumWithGradients(torch.autograd.Function):
    """Takes each chunk's gradients together with its loss, so that its logits are computed only once.

    The weight's gradient is large, so it goes straight to the `parameter`: one kernel then both scales and casts it.
    """

    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, parameter: Tensor, *operands: Any) -> Tensor:
        ctx.chunks, ctx.dtype = chunks, parameter.dtype
        wanted = ctx.needs_input_grad[2:]
        gradients = [t.new_empty(t.shape) if needed else None for t, needed in zip(operands, wanted, strict=True)]
        total = chunks.sum_with_gradients(gradients, *operands)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        if scale is None:
            return (None,) * len(ctx.needs_input_grad)
        wanted, (*operands, dx, d_weight, d_bias) = ctx.needs_input_grad[2:], ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the gradients' own graph
            total = ctx.chunks.losses_by_row(*operands).sum()
            found = torch.autograd.grad(total, [*compress(operands, wanted)], scale, create_graph=True)
            return None, None, *spread(found, wanted)
        if d_weight is not None:
            scaled = _compile(_scaled) if ctx.chunks.compiled else _scaled
            d_weight = scaled(d_weight[: ctx.chunks.classes], scale, ctx.dtype)
        dx, d_bias = (None if part is None else _scaled(part, scale, part.dtype) for part in (dx, d_bias))
        return None, d_weight, dx, None, d_bias


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `gradient * scale` in `dtype`. An axis keeps the scale in float32, and `out` avoids a float32 copy."""
    return torch.mul(gradient, scale[None], out=torch.empty_like(gradient, dtype=dtype))


def _losses(steps: tuple[Step, ...], classes: int, ignore_index: int, logits: Tensor, target: Tensor) -> Tensor:
    logits = after(steps, logits[:, :classes])
    return functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")


_compile: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = cache(partial(torch.compile, backend=inductor))
