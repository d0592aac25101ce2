"""The private names by which `generate` runs its prompts, and those of its caches.

They hold in Transformers 5.17 to 5.27, in PEFT 0.21 to 0.22 and in torch 2.11 to 2.13.
"""

from typing import Any

from torch import Tensor, nn

PREFILL = "_prefill"
"""The method by which `generate` runs its prompts. It takes their ids, the generation config and the other inputs."""


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call of `module` runs anything but its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def has_virtual_tokens(model: Any) -> bool:
    """Return whether PEFT, which takes over this method while it generates, puts a learned prompt before the rows."""
    config = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    return getattr(config, "is_prompt_learning", False)


def takes_adapters_by_row(module: nn.Module) -> bool:
    """Return whether PEFT has hooked this layer, to tell it the adapter of each row for one call of `generate`."""
    return bool(module._forward_pre_hooks_with_kwargs) and hasattr(module, "adapter_layer_names")


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers of `module` itself, in a fraction of the time that its methods take."""
    return [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]


def copy_token_count(source: Any, target: Any) -> None:
    """Give a recurrent layer of a cache the count of tokens that another has. Those of 5.17 keep none."""
    if hasattr(source, "cumulative_length_linear"):
        target.cumulative_length_linear.copy_(source.cumulative_length_linear)
