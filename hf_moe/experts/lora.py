"""Finds PEFT's adapters on a model's experts, and has them run inside our GEMMs."""

import re
import warnings
from typing import Any

from torch import nn

from hf_moe.layers.projections import names

_MLP_NAMES = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "c_fc")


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


def warn_of_missed_targets(model: nn.Module, layers: list[Any]) -> None:
    """Warn where a `LoraConfig` of `model` seems meant for the experts of these MoE layers, and has missed them."""
    wrapped = {
        f"{prefix.replace('.base_layer', '')}.{module.parameter_name}"
        for prefix, module in model.named_modules()
        if "parameter_name" in vars(module)
    }
    experts = next((m for layer in layers for m in layer.experts.modules() if hasattr(m, "has_gate")), None)
    if experts is None:
        return
    right = f"target_parameters={[f'experts.{name}' for name in names(experts)]}"
    for config in getattr(model, "peft_config", {}).values():
        for target in getattr(config, "target_parameters", None) or ():
            if not any(f".{name}".endswith(f".{target}") for name in wrapped):
                warnings.warn(f"target_parameters has {target!r}, which matched nothing. Use {right}.", stacklevel=3)
        if (named := _mlp_targets(config)) and not any("experts." in name for name in wrapped):
            warnings.warn(
                f"target_modules names {', '.join(named)}, but the experts are stacked parameters and no modules, so "
                f"they got no adapter. Add {right}.",
                stacklevel=3,
            )


def _mlp_targets(config: Any) -> list[str]:
    targets = getattr(config, "target_modules", None) or ()
    words = set(re.findall(r"\w+", targets if isinstance(targets, str) else " ".join(targets)))
    return [name for name in _MLP_NAMES if name in words]
