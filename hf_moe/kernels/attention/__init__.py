"""Causal attention over a row of tokens that holds several examples, none of which sees another.

The borders between the examples are given for each token, so no shape depends on how many examples a row has, or on
how long they are. One compiled graph, and one CUDA graph, therefore serves all rows of a length.

Shapes: T tokens, N query heads, M key heads (which divides N), D width of a query or key, V width of a value.
"""

import torch
from torch import Tensor

from hf_moe.kernels.attention.operators import attend_on_triton
from hf_moe.kernels.attention.reference import attend_in_pytorch
from hf_moe.kernels.triton_support import uses_triton

__all__ = ["attend_within_examples"]

_WIDEST_HEAD_BYTES = 1024


def attend_within_examples(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Let each token attend to itself and to the earlier tokens of its example. Returns (T, N, V).

    Args:
        query: (T, N, D).
        key: (T, M, D).
        value: (T, M, V).
        spans: (2, T) int32. For each token, the index of its example's first token, and that of its last.
        scale: The factor on the products of queries and keys.
        window: A token attends to at most this many tokens, itself included.
        sinks: (N,). For each head, the logit of one more key, whose value is zero.
        dropout: The probability with which an attention weight is dropped.
    """
    device = query.device
    if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
        query, key, value = (part.to(torch.get_autocast_dtype(device.type)) for part in (query, key, value))
    fits = max(key.shape[2], value.shape[2]) * query.itemsize <= _WIDEST_HEAD_BYTES
    attend = attend_on_triton if fits and uses_triton(query) else attend_in_pytorch
    return attend(query, key, value, spans, scale, window, sinks, dropout)
