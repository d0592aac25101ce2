"""The stock MoE architectures that a converted model can be written as, and what each cannot express."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from transformers import MixtralConfig, PreTrainedConfig, PreTrainedModel, Qwen2MoeConfig, Qwen3MoeConfig

from hf_moe.layers import LowRankExperts, MoELayer
from hf_moe.upcycling.families import family_of

# Qwen2-MoE always has a shared expert. Where ours has none it gets zeros, as wide as one block of llama.cpp's K-quants.
_UNUSED_SHARED_WIDTH = 256


@dataclass(frozen=True)
class Target:
    """A stock MoE architecture."""

    name: str
    config_class: type[PreTrainedConfig]
    llama_cpp_renormalises: bool = True  # It does not read `norm_topk_prob`.

    def has(self, setting: str) -> bool:
        return any(field.name == setting for field in fields(self.config_class))


_MIXTRAL = Target("Mixtral", MixtralConfig)
TARGETS = {
    "llama": _MIXTRAL,
    "mistral": _MIXTRAL,
    "qwen2": Target("Qwen2-MoE", Qwen2MoeConfig, llama_cpp_renormalises=False),
    "qwen3": Target("Qwen3-MoE", Qwen3MoeConfig),
}


def target_of(model: PreTrainedModel) -> Target:
    """The architecture that computes what `model` does. If there is none, the error names all that is in the way."""
    family = family_of(model.config).model_type
    way_out = "Share the model as it is, with `hf-moe push`: it loads wherever hf_moe is installed."
    if (target := TARGETS.get(family)) is None:
        raise ValueError(f"Transformers has no stock MoE for {family}; export takes {', '.join(TARGETS)}. {way_out}")
    if obstacles := list(_obstacles(model, target)):
        raise ValueError(f"{target.name} cannot express {'; nor '.join(obstacles)}. {way_out}")
    return target


def _obstacles(model: PreTrainedModel, target: Target) -> Iterator[str]:
    # Only eval mode matters. There "noisy", "switch" and "gshard" are plain top-k routers.
    config, moe = model.config, model.moe_config
    if moe.router == "sigmoid":
        yield "router='sigmoid', as it scores by softmax"
    if moe.balance == "bias":
        yield "balance='bias', as it chooses by the scores alone"
    if moe.router_bias:
        yield "router_bias=True, as its router has no bias"
    for name in ("capacity_factor", "eval_capacity_factor"):
        if getattr(moe, name) is not None:
            yield f"{name}={getattr(moe, name)}, as it drops no token"
    if not moe.normalize_top_k and not target.has("norm_topk_prob"):
        yield "normalize_top_k=False, as it always renormalises"
    if moe.shared_fraction and not target.has("shared_expert_intermediate_size"):
        yield f"shared_fraction={moe.shared_fraction}, as it has no shared expert"
    if _dense_layers(model) and not target.has("mlp_only_layers"):
        yield f"layers={list(model.moe_layers())}, as it has experts in every layer"
    for name in ("attention_bias", "mlp_bias"):
        if getattr(config, name, False) and family_of(config).model_type == "llama":
            yield f"{name}=True, as it has no biases"
    if len(set(getattr(config, "layer_types", None) or ())) > 1 and target.config_class is Qwen3MoeConfig:
        yield f"layer_types={config.layer_types}, as its layers all attend alike"


def stock_config(model: PreTrainedModel, target: Target) -> PreTrainedConfig:
    config, moe = model.config, model.moe_config
    layer = next(iter(model.moe_layers().values()))
    width = layer.experts.base.intermediate_size if moe.expert_rank else layer.experts.intermediate_size
    shared = _UNUSED_SHARED_WIDTH if layer.shared_expert is None else layer.shared_expert.intermediate_size
    attention = model.base_model.layers[0].self_attn
    settings: dict[str, Any] = {
        "num_experts": moe.num_experts,
        "num_local_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "norm_topk_prob": moe.normalize_top_k,
        "intermediate_size": config.intermediate_size if target.has("moe_intermediate_size") else width,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared,
        "mlp_only_layers": _dense_layers(model),
    }
    if family_of(config).model_type == "llama":
        settings["sliding_window"] = None  # Llama ignores one that strays into its config.
    elif target.config_class is Qwen3MoeConfig:  # It has no `layer_types` that could switch the window off.
        settings["use_sliding_window"] = attention.sliding_window is not None
    kept = {name: value for name, value in (config.to_dict() | settings).items() if target.has(name)}
    # The class's name tells which head to build. Saving replaces it.
    return target.config_class(**kept | {"architectures": [type(model).__name__], "head_dim": attention.head_dim})


def stock_weights(model: PreTrainedModel, config: PreTrainedConfig) -> dict[str, Tensor]:
    """The state dict of the stock model, on the CPU. It shares `model`'s memory where it can."""
    layers = {f"{name}.": module for name, module in model.named_modules() if isinstance(module, MoELayer)}
    weights = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(tuple(layers))}
    for prefix, layer in layers.items():
        weights |= {prefix + key: tensor.detach() for key, tensor in _layer_weights(layer, config).items()}
    return {key: tensor.cpu() for key, tensor in weights.items()}


def _layer_weights(layer: Any, config: PreTrainedConfig) -> dict[str, Tensor]:
    experts = layer.experts
    if isinstance(experts, LowRankExperts):
        experts = copy.deepcopy(experts).float().expand().cpu()  # In 16 bits, W + BA would round much of BA away.
    weights = {
        "gate.weight": layer.router.weight,
        "experts.gate_up_proj": experts.up,
        "experts.down_proj": experts.down_proj,
    }
    if isinstance(config, Qwen2MoeConfig):
        zeros, width, hidden = experts.up.new_zeros, config.shared_expert_intermediate_size, config.hidden_size
        shared = layer.shared_expert
        gate, up = (zeros(2 * width, hidden) if shared is None else shared.up).chunk(2)
        # Qwen2-MoE scales the shared expert by a sigmoid, which is one half at zero. But llama.cpp computes it as
        # silu(x) / x, which is NaN there, so one weight is float16's smallest number instead.
        half = zeros(1, hidden)
        half[0, 0] = 2**-24
        weights |= {
            "shared_expert.gate_proj.weight": gate.clone(),
            "shared_expert.up_proj.weight": up.clone(),
            "shared_expert.down_proj.weight": zeros(hidden, width) if shared is None else 2 * shared.down_proj,
            "shared_expert_gate.weight": half,
        }
    return weights


def _dense_layers(model: PreTrainedModel) -> list[int]:
    return sorted(set(range(model.config.num_hidden_layers)) - set(model.moe_layers()))
