"""Lists of tensors with gaps: an absent bias, or a gradient that nobody wants."""

from collections.abc import Iterable

from torch import Tensor


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def spread(tensors: Iterable[Tensor], wanted: Iterable[int]) -> list[Tensor | None]:
    """The reverse of `present`, with a gap wherever `wanted` is false."""
    remaining = iter(tensors)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]
