"""`experts_implementation="hf_moe"`: our kernels under the experts of Transformers' own MoE models."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hf_moe.compat.models import APPLY_GATE, apply_post_expert_norm, experts_implementation, has_stacked_experts
from hf_moe.compat.resuming import guard_resuming
from hf_moe.kernels import Projection, feed_forward
from hf_moe.kernels.activations import Traced, formula_of
from hf_moe.kernels.backend import FLOATS, compute_dtype
from hf_moe.nn import FeedForwardExperts
from hf_moe.nn.projections import Adapters, run_experts, traced


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters = None
) -> Tensor:
    """Run an experts module of Transformers, of any layout."""
    guard_resuming(module)
    compute = partial(_compute, module, hidden_states, top_k_index, top_k_weights)
    return run_experts(module, compute, top_k_index, adapters)


def _compute(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, up: Projection, down: Projection
) -> Tensor:
    activation, x = activation_of(module), hidden_states
    stored = down.weight if isinstance(down.weight, Tensor) else down.bias
    if stored is not None and x.dtype != stored.dtype in FLOATS and compute_dtype(x) != compute_dtype(stored):
        x = x.to(stored.dtype)  # some models keep their hidden states wider than their experts
    if not getattr(module, "has_post_expert_norm", False):
        y = feed_forward(x, top_k_index, top_k_weights, up, down, activation)
        return y if x is hidden_states else y.to(hidden_states.dtype)

    # The norm must see each assignment's result, so each goes through as a token of its own.
    index, kept = top_k_index.reshape(-1, 1), (top_k_index >= 0) & (top_k_index < down.num_experts)
    y = feed_forward(x.repeat_interleave(kept.shape[1], 0), index, torch.ones_like(index), up, down, activation)
    y = apply_post_expert_norm(module, y, index[:, 0].clamp(0, down.num_experts - 1)).unflatten(0, kept.shape)
    return (y * top_k_weights.where(kept, 0)[..., None]).sum(1).to(hidden_states.dtype)


def on_our_kernels(module: Any) -> bool:
    """Return whether these stacked experts run through `feed_forward`, and so can take fused adapters."""
    return isinstance(module, FeedForwardExperts) or experts_implementation(module.config) == "hf_moe"


def trace_activation(experts: Any) -> str | None:
    """Trace the experts' activation, and return its formula if it has one.

    Call this before compiling: blocks share one graph only if none of them still has to trace its activation.
    """
    if isinstance(experts, FeedForwardExperts):
        return formula_of(experts.kernel_activation, experts.gated)
    return activation_of(experts).formula if has_stacked_experts(experts) else None


def activation_of(module: Any) -> Traced:
    """Return the activation of an experts module of Transformers, as the kernels take it."""
    return traced(module, _activate, getattr(module, "act_fn", None), module.__dict__.get(APPLY_GATE))


def _activate(module: Any, h: Tensor) -> Tensor:
    return getattr(module, APPLY_GATE)(h) if module.has_gate else module.act_fn(h)


ALL_EXPERTS_FUNCTIONS.register("hf_moe", experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("hf_moe", experts_forward)
