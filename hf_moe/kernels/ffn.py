"""Feed-forward experts, from tokens and their routing to the mixed output."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_moe.kernels import twins
from hf_moe.kernels.backend import HALF, backend_for
from hf_moe.kernels.checks import check_activation, check_assignments, check_axes, check_shape, common_dtype
from hf_moe.kernels.cuda import few_tokens, ffn, routing
from hf_moe.kernels.grouped import grouped_matmul
from hf_moe.kernels.opaque import opaque
from hf_moe.kernels.permute import gather, scatter
from hf_moe.kernels.routing import sort_by_expert
from hf_moe.kernels.types import Activation


def expert_ffn(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Activation,
) -> Tensor:
    """Return, in the dtype of `x` (T, H), the sum over j of `weights[t, j]` times expert `index[t, j]` of `x[t]`.

    `down` is (E, H, I). `up` is (E, I, H), or (E, 2I, H) for gated experts, the gate first. `activation` is "silu",
    "gelu_tanh", "gelu" or "relu", or a function from the whole pre-activation to (rows, I). An index outside
    [0, E) is skipped. Follows autocast.
    """
    _check(x, index, weights, up, down, up_bias, down_bias, activation)
    backend, dtype = backend_for(x), common_dtype(x, up, down, up_bias, down_bias)
    (tokens, k), (num_experts, hidden, inner) = index.shape, down.shape
    if backend == "torch" or not tokens or callable(activation) or why_unfused(dtype, hidden, inner):
        plan = sort_by_expert(index, num_experts)
        h = grouped_matmul(scatter(x, plan), up, plan.offsets, up_bias)
        y = grouped_matmul(twins.activate(h, activation, inner), down, plan.offsets, down_bias)
        return gather(y, plan, weights).to(x.dtype)

    x, index, weights = x.contiguous(), index.contiguous(), weights.float().contiguous()
    operands = (x, weights, up, down, up_bias, down_bias)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        return _Fused.apply(*operands, index, activation, dtype, backend)
    if few_tokens.suits(tokens, k, num_experts):
        up, up_bias, down, down_bias = *_cast(up.dtype, up, up_bias), *_cast(down.dtype, down, down_bias)
        return _few_tokens(x, index, weights, up, down, up_bias, down_bias, activation, dtype)
    up, down, up_bias, down_bias = _cast(dtype, up, down, up_bias, down_bias)
    return _forward(x, index, weights, up, down, up_bias, down_bias, activation, backend, False)[0]


def why_unfused(dtype: torch.dtype, hidden: int, inner: int) -> str | None:
    """What keeps experts of this kind off the fused tensor-core kernels, if anything."""
    if dtype not in HALF:
        return "tensor cores take bfloat16 or float16, stored so or under autocast"
    if hidden % 8 or inner % 8:
        return "both widths must be multiples of 8"
    return None


def _check(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> None:
    check_axes("x", x, "(T, H)")
    check_axes("up", up, "(E, I, H)")
    check_axes("down", down, "(E, H, I)")
    (tokens, hidden), (num_experts, _, inner), wide = x.shape, down.shape, up.shape[1]
    check_assignments(index, num_experts)
    check_activation(activation, wide, inner)
    check_shape("index", index, "(T, k)", (tokens, index.shape[1]), x)
    check_shape("weights", weights, "(T, k)", index.shape, x)
    check_shape("up", up, "(E, I or 2I, H)", (num_experts, wide, hidden), x)
    check_shape("down", down, "(E, H, I)", (num_experts, hidden, inner), x)
    check_shape("up_bias", up_bias, "(E, I or 2I)", (num_experts, wide), x)
    check_shape("down_bias", down_bias, "(E, H)", (num_experts, hidden), x)


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [t if t is None else (t if t.dtype == dtype else t.to(dtype)).contiguous() for t in tensors]


class _Fused(torch.autograd.Function):
    """Keeps only x, the pre-activation and the routing; under autocast also the 16-bit weights, cast once a step."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        up: Tensor,
        down: Tensor,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        index: Tensor,
        activation: str,
        dtype: torch.dtype,
        backend: str,
    ) -> Tensor:
        operands = (x, weights, up, down, up_bias, down_bias)
        wanted = [t.dtype.itemsize if t is not None and t.requires_grad else 0 for t in operands]
        up, down, up_bias, down_bias = _cast(dtype, up, down, up_bias, down_bias)
        y, plan, h = _forward(x, index, weights, up, down, up_bias, down_bias, activation, backend, True)
        ctx.save_for_backward(x if wanted[2] else None, weights, up, down, down_bias, plan, h)
        ctx.settings = activation, backend, wanted
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        activation, backend, wanted = ctx.settings
        x, weights, up, down, down_bias, plan, h = ctx.saved_tensors
        gradients = iter(
            _backward(dy.contiguous(), x, weights, up, down, down_bias, plan, h, activation, backend, wanted)
        )
        return *[next(gradients) if itemsize else None for itemsize in wanted], None, None, None, None


def _forward_shapes(x: Tensor, index: Tensor, _: Tensor, up: Tensor, down: Tensor, *rest: Any) -> list[Tensor]:
    y, save = torch.empty_like(x), rest[-1]
    return [y, routing.empty_plan(index, up.shape[0]), ffn.empty_saved(index, up, down)] if save else [y]


def _backward_shapes(dy: Tensor, _: Tensor, weights: Tensor, up: Tensor, down: Tensor, *rest: Any) -> list[Tensor]:
    return [gradient for gradient in ffn.empty_gradients(dy, weights, up, down, rest[-1]) if gradient is not None]


_forward = opaque("ffn", ffn.forward, _forward_shapes)
_backward = opaque("ffn_backward", ffn.backward, _backward_shapes)
_few_tokens = opaque("ffn_few_tokens", few_tokens.ffn, lambda x, *_: torch.empty_like(x))
