"""Attention for one new token, which reads each cached key once.

Given a mask, Transformers copies the cache for each query head of a group, and on a large batch that takes longer than
the rest of the step. Here the heads of a group take the place of several queries instead.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from hf_moe.compat.models import name_attention_implementation

_IMPLEMENTATION = "hf_moe_one_token"


@contextmanager
def attending_by_groups(config: PreTrainedConfig) -> Iterator[None]:
    """Use this attention in place of "sdpa" for the steps that a model with this `config` takes inside the block."""
    name_attention_implementation(config, _IMPLEMENTATION)
    try:
        yield
    finally:
        name_attention_implementation(config, "sdpa")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep PyTorch from choosing cuDNN's attention, which takes seconds to start and 50 ms for each new length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and not torch.backends.cuda.mem_efficient_sdp_enabled())
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def with_additive_masks(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Return a step's `inputs` with 0 and -inf in its boolean masks. PyTorch would convert them in every layer."""

    def additive(mask: Any) -> Any:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.ndim != 4:
            return mask
        return torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)

    if (masks := inputs.get("attention_mask")) is None:
        return inputs
    by_kind = isinstance(masks, dict)
    return inputs | {"attention_mask": {kind: additive(m) for kind, m in masks.items()} if by_kind else additive(masks)}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    batch, heads, _one_token, width = query.shape
    groups = query.reshape(batch, key.shape[1], -1, width)
    if attention_mask is not None and attention_mask.is_floating_point():
        attention_mask = attention_mask.to(query.dtype)
    output = functional.scaled_dot_product_attention(groups, key, value, attention_mask, dropout, scale=scaling)
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
