"""Rounding to, and reading from, the short tables of values that 4-bit codes stand for."""

from functools import cache

import torch
from torch import Tensor

Table = tuple[float, ...]


def nearest(x: Tensor, table: Table, ties_up: bool = False) -> Tensor:
    """Return, as uint8, the position in the ascending `table` of the value nearest to each element of `x`."""
    values = _on_device(table, x.device)
    midpoints = values[:-1].add(values[1:]) / 2
    return torch.bucketize(x, midpoints, out_int32=True, right=ties_up).to(torch.uint8)


def look_up(table: Table, even: Tensor, odd: Tensor, scales: Tensor) -> Tensor:
    """Decode a matrix from the codes of its even and its odd columns, and the float32 scales of each row's blocks."""
    values = _on_device(table, scales.device)[torch.stack([even, odd], dim=-1).int()]
    return (values.view(*scales.shape, -1) * scales[..., None]).flatten(1)


def divide(x: Tensor, divisor: float) -> Tensor:
    """Return `x / divisor`, with the same bits on every device. Given a number, a GPU multiplies by its reciprocal."""
    return x / x.new_full((), divisor)


@cache  # a copy from the host could not be captured in a CUDA graph
def _on_device(table: Table, device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)
