"""A model in a few lines: what it is, how large, and which path its experts take."""

from typing import Any

import torch

from hf_moe.runs.console import short_count


def describe_model(name: str, model: Any, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Labelled lines about the `model` from `name`, whose experts compute on `device` in `dtype`."""
    layers, moe = model.moe_layers().values(), model.moe_config
    total = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    routed = sum(w.numel() for layer in layers for key, w in layer.experts.named_parameters() if "base" not in key)
    active = total - routed + routed * moe.top_k // moe.num_experts
    return {
        "Model": f"{name}: {len(layers)} layers of {moe.num_experts} experts, top-{moe.top_k}",
        "Parameters": f"{short_count(total)} total, {short_count(active)} active, {short_count(trained)} trained",
        "Kernels": f"PyTorch on {device}",
    }
