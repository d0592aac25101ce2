"""`experts_implementation="hf_moe"`: our kernels under the experts of Transformers' own MoE models."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from hf_moe.kernels import expert_ffn, gather, grouped_matmul, scatter, sort_by_expert
from hf_moe.kernels.backend import FLOATS, compute_dtype

# By exact class, since a subclass may compute anything.
_FUSED = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.NewGELUActivation: "gelu_tanh",
    activations.GELUTanh: "gelu_tanh",
    activations.GELUActivation: "gelu",
    nn.ReLU: "relu",
}


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run an experts module of Transformers. A layout or gate that is not fused gets grouped GEMMs around its own."""
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, name), module.down_proj
    up_bias, down_bias = (getattr(module, f"{name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    if hidden_states.dtype != up.dtype and up.dtype in FLOATS and compute_dtype(hidden_states) != compute_dtype(up):
        # Some models keep their hidden states wider than their experts.
        return experts_forward(module, hidden_states.to(up.dtype), top_k_index, top_k_weights).to(hidden_states.dtype)
    normed = getattr(module, "has_post_expert_norm", False)
    plain_gate = not module.has_gate or (module.is_concatenated and _uses_default_gate(module))
    activation = _FUSED.get(type(getattr(module, "act_fn", None)))
    if activation and plain_gate and not module.is_transposed and not normed:
        return expert_ffn(
            hidden_states, top_k_index, top_k_weights, up, down, up_bias, down_bias, activation=activation
        )

    if module.is_transposed:
        up, down = up.mT, down.mT
    plan = sort_by_expert(top_k_index, up.shape[0])
    h = grouped_matmul(scatter(hidden_states, plan), up, plan.offsets, up_bias)
    y = grouped_matmul(module._apply_gate(h) if module.has_gate else module.act_fn(h), down, plan.offsets, down_bias)
    if normed:
        y = module._apply_post_expert_norm(y, torch.clamp(top_k_index.flatten()[plan.order], 0, up.shape[0] - 1))
    return gather(y, plan, top_k_weights).to(hidden_states.dtype)


def _uses_default_gate(module: Any) -> bool:
    return type(module)._apply_gate is _default_apply_gate and "_apply_gate" not in module.__dict__


ALL_EXPERTS_FUNCTIONS.register("hf_moe", experts_forward)
