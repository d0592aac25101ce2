"""The operations of a decoding step in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor


class NormForm(NamedTuple):
    """How an RMS norm applies its weight."""

    offset: float
    """What is added to the weight first, as Gemma adds 1."""
    rounds_first: bool
    """Whether the normalised values are rounded to their dtype before they are scaled, as Llama's are."""


def rms_norm(x: Tensor, weight: Tensor, eps: float, form: NormForm) -> Tensor:
    wide = x.float()
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if form.rounds_first:
        normalised = normalised.to(x.dtype).float()
    return (normalised * (weight.float() + form.offset)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, kept = x.tensor_split([cos.shape[-1]], -1)
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None], kept], -1)


def add_low_rank(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return (y + x.float() @ a.float().T @ b.float().T * scale).to(y.dtype)
