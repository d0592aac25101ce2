"""Finds PEFT's adapters on a model's experts, and has them run inside our GEMMs."""

from typing import Any

from torch import nn

from hf_moe.layers.projections import names


def fuse_adapters(layer: nn.Module) -> None:
    """Fuse the adapters on the `experts` of an MoE layer, and those that it gets later."""
    if "_fuses_adapters" not in vars(layer):
        vars(layer)["_fuses_adapters"] = True
        layer.register_forward_pre_hook(adopt_wrappers)
    adopt_wrappers(layer)


def adopt_wrappers(layer: Any, _: object = None) -> None:
    """PEFT nests one wrapper for each parameter. Any but those of the two weights, such as a bias's, stay its own."""
    module = layer.experts
    while "parameter_name" in module.__dict__:
        if type(module).__module__.startswith("peft.tuners.lora") and _fusable(module):
            from hf_moe.experts.wrapper import ParamWrapper

            module.__class__ = ParamWrapper
        module = module.base_layer


def _fusable(wrapper: Any) -> bool:
    experts = wrapper.get_base_layer()
    return hasattr(experts, "has_gate") and wrapper.parameter_name in names(experts)


def unfused_wrapper(layer: Any) -> str | None:
    """Describe the first wrapper around the experts of `layer` that cannot hand its factors to the kernels."""
    module = layer.experts
    while type(module).__module__.startswith(("peft.", "hf_moe.experts.")):
        if "parameter_name" not in vars(module):
            return f"PEFT's {type(module).__name__} around them"
        if not _fusable(module):
            return f"an adapter on {module.parameter_name}"
        module = module.base_layer
    return None
