"""Feed-forward experts, from tokens and their routing to the mixed output. This file chooses which kernels run."""

import torch
from torch import Tensor

from hf_moe.kernels.activations import Activation, formula_of
from hf_moe.kernels.backend import FLOATS, HALF, backend_for
from hf_moe.kernels.cuda.operands import Operands, Settings
from hf_moe.kernels.ops import few_tokens, fused, unfused
from hf_moe.kernels.ops.checks import (
    check_activation,
    check_assignments,
    check_axes,
    check_projection,
    check_shape,
    common_dtype,
)
from hf_moe.kernels.ops.flattening import Flat, flatten
from hf_moe.kernels.runtime.routine import cached
from hf_moe.kernels.types import Projection

PIECE_TOKENS = 16384
"""Frozen experts take a long row in pieces of at least so many tokens, which bounds the memory for its sorted copies.
The rule looks only at shapes, so the results never depend on how much memory is free."""
MOST_SAVED_PIECES = 3
"""With more pieces, the fused kernels recompute each for its backward pass. Attention outweighs that in such a row."""
_ROWS_OF_AN_EXPERT = 1024
"""A piece gives each expert at least so many rows on average, so that reading the weights again costs little."""


def feed_forward(
    x: Tensor, index: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Activation
) -> Tensor:
    """Return, in the dtype of `x` (T, H), the sum over j of `weights[t, j]` times expert `index[t, j]` of `x[t]`.

    `down` is (E, H, I). `up` is (E, I, H), or (E, 2I, H) for gated experts. `activation` is one of `ACTIVATIONS`, for
    which the gate comes first, or a function from the entire pre-activation to (rows, I). An index outside [0, E) is
    skipped. The products follow autocast.
    """
    if (count := _count_pieces(index, up, down)) == 1:
        return _in_one_piece(Operands(x, index, weights, up, down), activation)
    pieces = zip(x.tensor_split(count), index.tensor_split(count), weights.tensor_split(count), strict=True)
    recomputes = count > MOST_SAVED_PIECES
    return torch.cat([_in_one_piece(Operands(*piece, up, down), activation, recomputes) for piece in pieces])


def _count_pieces(index: Tensor, up: Projection, down: Projection) -> int:
    """Return in how many pieces the tokens are taken. Weights that train would need a gradient for each piece."""
    if index.ndim != 2 or index.shape[0] < 2 * PIECE_TOKENS:
        return 1
    if any(isinstance(weight, Tensor) and weight.requires_grad for weight in (up.weight, down.weight)):
        return 1
    return max(1, int(min(index.shape[0] // PIECE_TOKENS, index.numel() // (_ROWS_OF_AN_EXPERT * down.num_experts))))


def _in_one_piece(operands: Operands, activation: Activation, recomputes: bool = False) -> Tensor:
    tensors, up, down = flatten(*operands), operands.up, operands.down
    run = _cached_kernels(operands, tensors, activation, recomputes)
    if run is None:
        return unfused.feed_forward(operands, activation)
    return run(tensors, None if up.refetch is None and down.refetch is None else (up.refetch, down.refetch))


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
    """Call `feed_forward` on projections that are given as bare tensors."""
    return feed_forward(x, index, weights, Projection(up, up_bias), Projection(down, down_bias), activation)


def why_unfused(dtype: torch.dtype, hidden: int, inner: int) -> str | None:
    """Return what keeps experts of this kind off the fused tensor-core kernels, if anything does."""
    if dtype not in HALF:
        return "tensor cores take bfloat16 or float16, stored so or under autocast"
    if hidden % 8 or inner % 8:
        return "both widths must be multiples of 8"
    return None


def _cached_kernels(operands: Operands, tensors: Flat, activation: Activation, recomputes: bool) -> fused.Run | None:
    """Return what `_choose_kernels` does, from the cache if it has seen these layouts under these settings."""
    x, _, _, up, down = operands
    if (backend := backend_for(x)) == "torch" or torch.compiler.is_compiling():
        return _choose_kernels(operands, tensors, activation, recomputes)
    device = "cuda" if x.is_cuda else "cpu"
    name = (
        _choose_kernels,
        backend,
        recomputes,
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        activation if isinstance(activation, str) else (formula_of(activation, True),),
        up.format,
        up.lora_scale,
        down.format,
        down.lora_scale,
    )
    return cached(name, tensors, lambda: _choose_kernels(operands, tensors, activation, recomputes))


def _choose_kernels(operands: Operands, tensors: Flat, activation: Activation, recomputes: bool) -> fused.Run | None:
    """Check the arguments, and return a function that runs such operands on fused kernels, if any can."""
    x, index, weights, up, down = operands
    _check_experts(x, up, down, activation)
    check_assignments(index, down.num_experts)
    check_shape("index", index, "(T, k)", (x.shape[0], index.shape[1]), x)
    check_shape("weights", weights, "(T, k)", index.shape, x)
    if not (settings := _fused_settings(x, index.shape[1], up, down, activation)):
        return None
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return fused.with_recomputation(settings) if recomputes else fused.with_gradients(settings, operands)
    if few_tokens.suits(x.shape[0], settings.top_k, up, down):
        return few_tokens.experts(settings, operands)
    return fused.without_gradients(settings, operands)


def _fused_settings(x: Tensor, top_k: int, up: Projection, down: Projection, activation: Activation) -> Settings | None:
    """Return what the fused kernels need to know of these experts, or None if they cannot run them."""
    plain = [t for t in (up.weight, up.bias, down.weight, down.bias) if isinstance(t, Tensor)]
    backend, dtype, (_, hidden, inner) = backend_for(x), common_dtype(x, *plain), down.weight.shape
    formula = formula_of(activation, up.weight.shape[1] > inner)
    if backend == "torch" or not x.shape[0] or not formula or why_unfused(dtype, hidden, inner):
        return None
    if not _fits(up) or not _fits(down):
        return None
    return Settings(formula, dtype, backend, top_k, up.format, up.lora_scale, down.format, down.lora_scale)


def _fits(projection: Projection) -> bool:
    """The fused kernels take no LoRA factor in float64, and have no gradient for a weight that the experts share."""
    weight, adapter = projection.weight, projection.adapter
    if adapter is None:
        return True
    trains_shared = isinstance(weight, Tensor) and weight.requires_grad and weight.shape[0] != adapter.a.shape[0]
    return adapter.a.dtype in FLOATS and adapter.b.dtype in FLOATS and not trains_shared


def _check_experts(x: Tensor, up: Projection, down: Projection, activation: Activation) -> None:
    check_axes("x", x, "(T, H)")
    check_axes("up", up.weight, "(E, I, H)")
    check_axes("down", down.weight, "(E, H, I)")
    hidden, num_experts, wide, inner = x.shape[1], down.num_experts, up.weight.shape[1], down.weight.shape[2]
    check_activation(activation, wide, inner)
    check_projection("up", up, "(E, I or 2I, H)", (num_experts, wide, hidden), x)
    check_projection("down", down, "(E, H, I)", (num_experts, hidden, inner), x)
