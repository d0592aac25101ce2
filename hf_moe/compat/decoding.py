"""The private names by which `generate` runs its prompts, and those of its caches.

They hold in Transformers 5.17 to 5.27, and in torch 2.11 to 2.13.
"""

from typing import Any

from torch import nn

PREFILL = "_prefill"
"""The method by which `generate` runs its prompts. It takes their ids, the generation config and the other inputs."""


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call of `module` runs anything but its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def copy_token_count(source: Any, target: Any) -> None:
    """Give a recurrent layer of a cache the count of tokens that another has. Those of 5.17 keep none."""
    if hasattr(source, "cumulative_length_linear"):
        target.cumulative_length_linear.copy_(source.cumulative_length_linear)
