"""Seeing through the wrappers that PEFT 0.21 and 0.22 put round a module. This does not import PEFT."""

from typing import Any

from torch import nn


def running_module(module: Any) -> nn.Module:
    """Return the module that a call of `module` ends in: a LoRA layer's base, or a copy among `modules_to_save`."""
    if "base_layer" in module._modules:
        return running_module(module.base_layer)
    if "modules_to_save" not in module._modules:
        return module
    copies = [module.modules_to_save[name] for name in module.active_adapters if name in module.modules_to_save]
    return copies[0] if copies and not module.disable_adapters else module.original_module
