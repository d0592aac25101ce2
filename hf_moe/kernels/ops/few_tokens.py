"""The experts for a handful of tokens that need no gradient. Each projection goes as `Projection.tensors`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels.cuda import few_tokens
from hf_moe.kernels.cuda.ffn import Settings
from hf_moe.kernels.ops.autograd import opaque
from hf_moe.kernels.runtime.launch import submit
from hf_moe.kernels.types import Gate


def suits(tokens: int, top_k: int, parts: Sequence[Any], num_experts: int) -> bool:
    return few_tokens.suits(tokens, top_k, num_experts) and parts[0].stride(2) == parts[5].stride(2) == 1


def route_and_run(
    settings: Settings, x: Tensor, gate: Gate, parts: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, choices = x.contiguous(), (x.shape[0], gate.top_k)
    results = (
        torch.empty_like(x),
        x.new_empty(choices, dtype=torch.int64),
        x.new_empty(choices, dtype=torch.float32),
        x.new_empty(2 * gate.weight.shape[0] + 3, dtype=torch.float32),
    )
    router = gate.weight.contiguous(), None if gate.bias is None else gate.bias.contiguous(), gate.normalize
    submit(few_tokens.route_and_forward, settings, x, *router, *results, *_readable(parts))
    return results


def _launch(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    parts: Sequence[Tensor | None],
    formula: str,
    dtype: torch.dtype,
    backend: str,
    top_k: int,
    up_scale: float,
    down_scale: float,
) -> Tensor:
    settings, out = Settings(formula, dtype, backend, top_k, up_scale, down_scale), torch.empty_like(x)
    submit(few_tokens.forward, settings, x, index, weights, out, *_readable(parts))
    return out


def _readable(parts: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The kernel takes any dtype as it is, and B with any strides."""
    return [part if part is None or at % 5 == 4 else part.contiguous() for at, part in enumerate(parts)]


run = opaque("ffn_few_tokens", _launch, lambda x, *_: torch.empty_like(x))
