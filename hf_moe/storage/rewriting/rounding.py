"""Rounding a fine-tuned weight so that the fine-tune survives.

An adapter moves most weights by far less than the distance between two values of a 4-bit format, and many by less
than that of bfloat16. Rounding to the nearest value then puts them back where they were. So we round to the point that
is nearest among those that keep the change: its difference from the old weight, projected on the true change, is as
long as the true change. By a Lagrange multiplier, that point is the nearest rounding of `after + push * change` for
one number `push`. The few weights that move a whole step make up for all the others.

If the old weight was quantized in the same format, that alone would put the whole change into the blocks with the
smallest scales, where steps are cheap, and none into the others. On Granite in MXFP4 it kept 75% of the gain in loss.
So there each weight first rounds up or down at random, with the odds that make it right on average.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_CLOSE_ENOUGH = 0.005  # No push is needed if the share that is kept without one is this close to one.
_LARGEST_PUSH = 2.0**30  # Only weights at the end of the format's range fail to move by then.
_BISECTIONS = 16
_ON_THE_GRID = 0.01  # The mean distance to the nearest value, in steps. It is 0.25 for weights that were never rounded.


class Grid(NamedTuple):
    """The values of a floating-point format, before any scale is applied."""

    eps: float
    """The step from one to the next value."""
    smallest_normal: float
    largest: float
    is_quantized: bool = False
    lowest: float | None = None
    """The lowest value, if it is not the negative of the largest."""

    def steps(self, x: Tensor) -> Tensor:
        """Return the distance between the two values on either side of each element of the float32 tensor `x`."""
        power_of_two = (x.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent's bits alone
        return power_of_two.clamp_(min=self.smallest_normal).mul_(self.eps)

    def snap(self, x: Tensor, dither: Tensor | None = None) -> Tensor:
        """Round `x` to the nearest values, after adding to each element its `dither`, a fraction of its step."""
        steps = self.steps(x)
        counts = x / steps if dither is None else torch.addcdiv(dither, x, steps)
        return counts.round_().mul_(steps).clamp_(self.lowest or -self.largest, self.largest)


E2M1 = Grid(eps=0.5, smallest_normal=1.0, largest=6.0, is_quantized=True)
E4M3 = Grid(eps=2**-3, smallest_normal=2**-6, largest=448.0, is_quantized=True)
INT4 = Grid(eps=2**-3, smallest_normal=8.0, largest=7.0, is_quantized=True, lowest=-8.0)  # all subnormal: steps of one


def grid_of(dtype: torch.dtype) -> Grid:
    """Return the grid of a 16-bit dtype. A value beyond its range stays, and so becomes infinite when it is cast."""
    return Grid(torch.finfo(dtype).eps, max(torch.finfo(dtype).smallest_normal, 2**-100), torch.inf)


def round_keeping_change(before: Tensor | None, after: Tensor, grid: Grid, scales: Tensor | float = 1.0) -> Tensor:
    """Return `after / scales` rounded to `grid`, such that all of the change from `before` is kept.

    Args:
        before: The weight before it was fine-tuned, or None to round to the nearest values.
        after: The weight to round, in float32.
        grid: The format's values.
        scales: The scale of each element.
    """
    if before is None:
        return grid.snap(after / scales)
    change = after - before
    target, direction = (after / scales).flatten(), (change / scales).flatten()
    worth = (change * scales).flatten()  # what a step of one adds to the change that is kept
    dither = _dither(target - direction, direction, grid) if grid.is_quantized else None
    rounded = grid.snap(target, dither)
    lost = torch.dot(target - rounded, worth).item()
    if abs(lost) > _CLOSE_ENOUGH * change.square().sum().item():
        sign = 1 if lost > 0 else -1  # Rounding can also overshoot, and is then pushed backwards.
        near, far = _bracket(rounded, target, sign * direction, sign * worth, sign * lost, grid, dither)
        rounded = far if sign > 0 else near  # It is the one that keeps more.
    return rounded.view(after.shape)


def _dither(start: Tensor, direction: Tensor, grid: Grid) -> Tensor | None:
    """Return uniform noise for the elements that move by less than a step, if they `start` on the grid's values.

    Anywhere else their distances to the grid are as good as random already, and noise would only double the error.
    """
    steps = grid.steps(start)
    if (grid.snap(start) - start).div_(steps).abs_().mean() > _ON_THE_GRID:
        return None
    # The weight seeds its noise, so that an export can be repeated, and no two matrices have the same.
    generator = torch.Generator().manual_seed(int(start.view(torch.int32).sum()))
    return torch.rand(len(start), generator=generator).sub_(0.5).mul_(direction.abs() < steps)


def _bracket(
    rounded: Tensor, target: Tensor, direction: Tensor, worth: Tensor, lost: float, grid: Grid, dither: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the roundings of `target + push * direction` just below and above the push that regains what is `lost`."""
    near, low, high = rounded, 0.0, 1.0
    while True:
        far = grid.snap(torch.add(target, direction, alpha=high), dither)
        if (regained := torch.dot(far - near, worth).item()) >= lost or high >= _LARGEST_PUSH:
            break
        near, low, high, lost = far, high, 2 * high, lost - regained

    # Only the elements that round differently at the two ends still matter, and each bisection halves their number.
    undecided = (near != far).nonzero().squeeze(1)
    for _ in range(_BISECTIONS):
        push = (low + high) / 2
        pushed = torch.add(target[undecided], direction[undecided], alpha=push)
        trial = grid.snap(pushed, None if dither is None else dither[undecided])
        if (regained := torch.dot(trial - near[undecided], worth[undecided]).item()) < lost:
            near[undecided], low, lost = trial, push, lost - regained
        else:
            far[undecided], high = trial, push
        undecided = undecided[near[undecided] != far[undecided]]
    return near, far
