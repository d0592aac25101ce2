"""The module that takes the place of a block's MLP."""

from contextlib import nullcontext

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from hf_moe.compat.models import experts_implementation, has_device_hook
from hf_moe.config import MoEConfig
from hf_moe.kernels.backend import plain_pytorch
from hf_moe.layers import MoELayer
from hf_moe.layers.build import build_experts, build_router
from hf_moe.upcycling.families import family_of
from hf_moe.upcycling.weights import upcycle

# Transformers' names for the activations that the kernels fuse.
FUSED_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    "relu": "relu",
}


class MoEMLP(MoELayer):
    """An `MoELayer` that follows its model's `config`, and has the dense MLP's dropout."""

    dropout = 0.0
    config: PreTrainedConfig | None = None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        eager = self.config is not None and experts_implementation(self.config) == "eager"
        # Low-rank experts read their base without calling it, so accelerate would leave its offloaded weights unloaded.
        base = self.experts._modules.get("base")
        if has_device_hook(base):
            with align_module_device(base), plain_pytorch() if eager else nullcontext():
                y = super().forward(x, mask)
        elif eager:
            with plain_pytorch():
                y = super().forward(x, mask)
        else:
            y = super().forward(x, mask)
        return nn.functional.dropout(y, self.dropout) if self.dropout and self.training else y


def moe_from_mlp(
    mlp: nn.Module, model_config: PreTrainedConfig, config: MoEConfig, layer: int, experts: range | None = None
) -> MoEMLP:
    """Build the replacement for `mlp`, the dense MLP of block number `layer`, with only `experts` if they are given."""
    family = family_of(model_config)
    dense = family.read_mlp(mlp)
    experts = range(config.num_experts) if experts is None else experts
    hidden_size, width = dense.down.shape
    activation = family.activation(model_config)
    factory = {"device": "meta", "dtype": dense.down.dtype}
    routed, shared = build_experts(
        config,
        hidden_size,
        width,
        num_experts=len(experts),
        activation=FUSED_ACTIVATIONS.get(activation) or ACT2FN[activation],
        gated=len(family.up) == 2,
        bias=dense.down_bias is not None,
        **factory,
    )
    moe = MoEMLP(build_router(config, hidden_size, **factory), routed, shared_expert=shared)
    moe.dropout = family.dropout(model_config)
    if config.expert_rank is not None and freezes_dense(config):
        # The little that is trained is held in float32, as its small updates would round away in a 16-bit model's.
        moe.to(torch.promote_types(dense.down.dtype, torch.float32))
        routed.get_submodule("base").to(dense.down.dtype)
    if not dense.down.is_meta:
        drawn = upcycle(dense, config, layer, experts)
        state = {key: _like(empty, drawn.get(key), dense.down.device) for key, empty in moe.state_dict().items()}
        moe.load_state_dict(state, assign=True)
    return moe.train(mlp.training)


def freezes_dense(config: MoEConfig) -> bool:
    return config.expert_rank is not None if config.freeze_dense is None else config.freeze_dense


def _like(empty: Tensor, value: Tensor | None, device: torch.device) -> Tensor:
    return torch.zeros_like(empty, device=device) if value is None else value.to(device, empty.dtype).contiguous()
