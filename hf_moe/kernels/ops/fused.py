"""The fused experts, as an autograd function over operators. Each projection goes as `Projection.tensors`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels.cuda import ffn, gemm, routing, tiles
from hf_moe.kernels.cuda.ffn import Settings
from hf_moe.kernels.cuda.projections import padded_rank
from hf_moe.kernels.ops.autograd import begin_backward, opaque, save
from hf_moe.kernels.runtime.launch import submit

# Where each part stands among the tensors of both projections.
_UP, _UP_A, _DOWN, _DOWN_A = 0, 3, 5, 8


def run(settings: Settings, x: Tensor, index: Tensor, weights: Tensor, parts: list[Any]) -> Tensor:
    """The forward pass alone, which keeps nothing."""
    return _forward(x, index, weights, _readable(parts, settings.dtype), False, *settings)[0]


def _readable(parts: Sequence[Any], dtype: torch.dtype) -> list[Tensor | None]:
    """Weights and biases as the GEMMs read them. A weight keeps its layout if that is one of their two."""
    result = []
    for weight, scales, bias, a, b in (parts[:_DOWN], parts[_DOWN:]):
        if scales is not None:
            weight, scales = weight.contiguous(), scales.contiguous()
        elif weight.dtype != dtype:
            weight = weight.to(dtype)
        if not weight.is_contiguous() and not weight.mT.is_contiguous():
            weight = weight.contiguous()
        result += [weight, scales, None if bias is None else bias.to(dtype).contiguous(), a, b]
    return result


class Fused(torch.autograd.Function):
    """Keeps x, the pre-activation, the routing and LoRA's narrow activations; under autocast also the cast weights."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, index: Tensor, x: Tensor, weights: Tensor, *stored: Any) -> Tensor:
        wanted = [t.dtype.itemsize if t is not None and t.requires_grad else 0 for t in (x, weights, *stored)]
        parts = _readable(stored, settings.dtype)
        y, *kept = _forward(x, index, weights, parts, True, *settings)
        save(ctx, x if wanted[2 + _UP] or wanted[2 + _UP_A] else None, *parts, *kept)
        ctx.settings, ctx.wanted = settings, wanted
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = begin_backward(ctx)
        gradients = iter(_backward(dy.contiguous(), x, saved[:10], saved[10:], ctx.wanted, *ctx.settings))
        return None, None, *[next(gradients) if itemsize else None for itemsize in ctx.wanted]


def _launch_forward(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    parts: Sequence[Tensor | None],
    saves: bool,
    formula: str,
    dtype: torch.dtype,
    backend: str,
    top_k: int,
    up_scale: float,
    down_scale: float,
) -> list[Tensor]:
    results = _empty_results(x, index, parts, saves, dtype)
    settings = Settings(formula, dtype, backend, top_k, up_scale, down_scale)
    submit(ffn.forward, settings, _gatherable(x, parts, settings), index, weights, *results, *parts)
    return _present(results)


def _launch_backward(
    dy: Tensor,
    x: Tensor | None,
    parts: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    wanted: Sequence[int],
    formula: str,
    dtype: torch.dtype,
    backend: str,
    top_k: int,
    up_scale: float,
    down_scale: float,
) -> list[Tensor]:
    gradients = _empty_gradients(dy, parts, wanted, top_k)
    settings = Settings(formula, dtype, backend, top_k, up_scale, down_scale)
    narrow = (None if parts[_UP_A] is None else kept[2], None if parts[_DOWN_A] is None else kept[-1])
    tokens = (_gatherable(dy, parts, settings), None if x is None else _gatherable(x, parts, settings))
    submit(ffn.backward, settings, *tokens, *kept[:2], *narrow, *gradients[:2], *parts, *gradients[2:])
    return _present(gradients)


def _gatherable(tokens: Tensor, parts: Sequence[Any], settings: Settings) -> Tensor:
    """The copy to sorted rows casts on its way, but a GEMM that gathers cannot."""
    if tokens.dtype == settings.dtype:
        return tokens
    adapted = parts[_UP_A] is not None or parts[_DOWN_A] is not None
    return tokens.to(settings.dtype) if adapted or tiles.gathers(settings.backend, parts[_UP].shape[1]) else tokens


def _empty_results(
    x: Tensor, index: Tensor, parts: Sequence[Any], saves: bool, dtype: torch.dtype
) -> list[Tensor | None]:
    """The output, and if it `saves`: the plan, the pre-activation, and the narrow activations of each adapter."""
    if not saves:
        return [torch.empty_like(x), None, None, None, None]
    up, down, factors, size = parts[_UP], parts[_DOWN], (parts[_UP_A], parts[_DOWN_A]), index.numel()
    inner = down.shape[2] * (2 if down.dtype == torch.uint8 else 1)
    num_experts = max([part.shape[0] for part in (up, down, *factors) if part is not None])
    h = x.new_empty((size, gemm.saved_width(inner, up.shape[1] // inner)), dtype=dtype)
    narrow = [None if a is None else h.new_empty((size, padded_rank(a.shape[1]))) for a in factors]
    return [torch.empty_like(x), routing.empty_plan(index, num_experts), h, *narrow]


def _empty_gradients(dy: Tensor, parts: Sequence[Any], wanted: Sequence[int], top_k: int) -> list[Tensor | None]:
    """`wanted` has the bytes per number of x, the routing weights and each part, or 0 to leave its gradient out.

    Each is laid out as its tensor is, so that autograd need not copy it.
    """
    return [
        torch.empty_like(dy) if wanted[0] else None,
        dy.new_empty((dy.shape[0], top_k), dtype=torch.float32) if wanted[1] else None,
        *[
            torch.empty_like(part, dtype=torch.float32 if itemsize == 4 else part.dtype) if itemsize else None
            for part, itemsize in zip(parts, wanted[2:], strict=True)
        ],
    ]


def _present(tensors: list[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


_forward = opaque(
    "ffn",
    _launch_forward,
    lambda x, index, _, parts, saves, *rest: _present(_empty_results(x, index, parts, saves, Settings(*rest).dtype)),
)
_backward = opaque(
    "ffn_backward",
    _launch_backward,
    lambda dy, x, parts, kept, wanted, *rest: _present(_empty_gradients(dy, parts, wanted, Settings(*rest).top_k)),
)
