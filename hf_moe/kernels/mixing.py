"""The activations of low-rank experts, which would otherwise take a dozen passes over memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_moe.kernels import twins
from hf_moe.kernels.backend import backend_for
from hf_moe.kernels.checks import check_activation, check_axes, check_floating, check_shape
from hf_moe.kernels.cuda import mixing
from hf_moe.kernels.opaque import opaque
from hf_moe.kernels.types import Activation


def mix_activations(
    shared: Tensor, delta: Tensor, weights: Tensor, activation: Activation, width: int
) -> tuple[Tensor, Tensor]:
    """Activate `shared[t] + delta[t, j]` to `width` numbers, as `activate` does, and scale them by `weights[t, j]`.

    Takes `shared` (T, W), `delta` (T, k, W) and `weights` (T, k). Returns the results (T, k, width), and their sum
    over j (T, width), in the dtype of `delta`.
    """
    check_axes("delta", delta, "(T, k, W)")
    check_floating("delta", delta)
    tokens, k, wide = delta.shape
    check_shape("shared", shared, "(T, W)", (tokens, wide), delta)
    check_shape("weights", weights, "(T, k)", (tokens, k), delta)
    check_activation(activation, wide, width)
    shared = shared.to(delta.dtype)
    if backend_for(delta) == "torch" or callable(activation) or width % 8 or k > mixing.MAX_CHOICES:
        return twins.mix_activations(shared, delta, weights, activation, width)
    operands = shared.contiguous(), delta.contiguous(), weights.float().contiguous()
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        return _Mix.apply(*operands, activation, width)
    weighted, mixed = _forward(*operands, activation, width, False)
    return weighted, mixed


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shared: Tensor, delta: Tensor, weights: Tensor, activation: str, width: int
    ) -> tuple[Tensor, Tensor]:
        weighted, mixed, h = _forward(shared, delta, weights, activation, width, True)
        ctx.save_for_backward(h, weights)
        ctx.activation = activation
        return weighted, mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_weighted: Tensor, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        h, weights = ctx.saved_tensors
        return *_backward(h, weights, d_weighted.contiguous(), d_mixed.contiguous(), ctx.activation), None, None


_forward = opaque("mix", mixing.forward, mixing.empty_results)
_backward = opaque("mix_backward", mixing.backward, mixing.empty_gradients)
