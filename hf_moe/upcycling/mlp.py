"""The module that takes the place of a block's MLP."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from hf_moe.config import MoEConfig
from hf_moe.kernels import use_kernels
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
    """An `MoELayer` for a block, which calls its MLP with the hidden states alone. The model tells it the rest."""

    dropout = 0.0
    _mask: Tensor | None = None
    _eager = False

    def expect(self, mask: Tensor | None, eager: bool) -> None:
        """Set the attention mask (batch, past and new tokens) for the calls to come, and whether to avoid kernels."""
        if mask is not None or self._mask is not None or eager != self._eager:  # setattr would show in generation
            self._mask, self._eager = mask, eager

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None and self._mask is not None:
            mask = self._mask[:, -x.shape[1] :].to(x.device)
        # Low-rank experts read their base without calling it, so accelerate would leave its offloaded weights unloaded.
        base = self.experts._modules.get("base")
        if self._eager or hasattr(base, "_hf_hook"):
            with ExitStack() as stack:
                if self._eager:
                    stack.enter_context(use_kernels("torch"))
                if base is not None:
                    stack.enter_context(align_module_device(base))
                y = super().forward(x, mask)
        else:
            y = super().forward(x, mask)
        return nn.functional.dropout(y, self.dropout) if self.dropout and self.training else y

    def checkpoint(self, checkpoint: Callable[..., Any], block: Callable[..., Any], *args: Any) -> Any:
        """`checkpoint(block, *args)`, with a recompute that sees today's mask even if other batches come between."""
        expected = self._mask, self._eager

        def run(*args: Any) -> Any:
            self.expect(*expected)
            return block(*args)

        return checkpoint(run, *args)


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
