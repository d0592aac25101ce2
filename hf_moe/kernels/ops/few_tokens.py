"""The experts for a handful of tokens that need no gradient. Tensors go as in fused.py."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_moe.gaps import present
from hf_moe.kernels.cuda import few_tokens
from hf_moe.kernels.cuda.ffn import Settings
from hf_moe.kernels.ops.autograd import opaque
from hf_moe.kernels.runtime.routine import Routine, remembered


def suits(tokens: int, top_k: int, parts: Sequence[Any], num_experts: int) -> bool:
    return few_tokens.suits(tokens, top_k, num_experts) and parts[0].stride(2) == parts[5].stride(2) == 1


def experts(settings: Settings, tensors: Sequence[Any]) -> Callable[[Sequence[Any]], Tensor]:
    """Runs tensors like these."""
    if torch.compiler.is_compiling():
        return lambda given: _operator(given, *settings)
    x, index, weights, *parts = tensors
    arguments = settings, x.contiguous(), index.contiguous(), weights.float().contiguous(), _readable(parts)
    routine = Routine(x.device, few_tokens.forward, arguments, [x.new_empty(x.shape)])
    return lambda given: routine(present(given))[0]


def router_and_experts(settings: Settings, normalize: bool, tensors: Sequence[Any]) -> Routine:
    """In place of the index and the routing weights come the router's weight and bias."""
    x, gate, bias, *parts = tensors
    arguments = settings, normalize, x.contiguous(), gate.contiguous(), bias if bias is None else bias.contiguous()
    results = [
        x.new_empty(x.shape),
        x.new_empty((len(x), settings.top_k), dtype=torch.int64),
        x.new_empty((len(x), settings.top_k), dtype=torch.float32),
        x.new_empty(2 * len(gate) + 3, dtype=torch.float32),
    ]
    return Routine(x.device, few_tokens.route_and_forward, (*arguments, _readable(parts)), results)


def _readable(parts: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The kernel takes any dtype as it is, and B with any strides."""
    return [part if part is None or at % 5 == 4 else part.contiguous() for at, part in enumerate(parts)]


def _launch(
    tensors: Sequence[Tensor | None],
    formula: str,
    dtype: torch.dtype,
    backend: str,
    top_k: int,
    up_scale: float,
    down_scale: float,
) -> Tensor:
    settings = Settings(formula, dtype, backend, top_k, up_scale, down_scale)
    return remembered((experts, settings), tensors, partial(experts, settings, tensors))(tensors)


_operator = opaque("ffn_few_tokens", _launch, lambda tensors, *_: tensors[0].new_empty(tensors[0].shape))
