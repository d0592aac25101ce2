"""Brings tensors into the dtypes and strides that launches were prepared for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_moe.compat.compiler import unobserved


def layouts_of(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Return the layout of each tensor, which is its dtype and its strides, or None if the tensor is absent."""
    return [None if tensor is None else (tensor.dtype, tensor.stride()) for tensor in tensors]


def conformed(tensors: Sequence[Tensor | None], layouts: Sequence[Any]) -> list[Any]:
    """Return `tensors`, with a copy in place of each that lacks its layout."""
    with unobserved():
        return [
            tensor if tensor is None or (tensor.dtype, tensor.stride()) == layout else laid_out(tensor, *layout)
            for tensor, layout in zip(tensors, layouts, strict=True)
        ]


def laid_out(tensor: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    """Return a copy with this dtype and these strides, of which some may be 0."""
    copy = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy
