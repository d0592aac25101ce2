"""The channel between a model and a layer deep inside it, whose block passes on nothing but hidden states."""

from typing import Any

from torch import Tensor, nn

from hf_moe.layers.routing import Routing


class Tap:
    """What goes into one call of an MoE layer, and what comes out. It is attached for that call alone.

    Args:
        mask: (T,), False for padding.
        first: Under checkpointing, the `choices` of the first forward pass, which the recomputation must repeat. That
            first pass gets a blank, so that both run the same operations.
    """

    def __init__(self, mask: Tensor | None = None, first: Tensor | None = None) -> None:
        self.mask, self.first = mask, first
        self.choices: Tensor | None = None
        self.logits: Tensor | None = None
        self.routing: Routing | None = None


def attach(module: nn.Module, tap: Any) -> None:
    object.__setattr__(module, "_tap", tap)  # nn.Module's own setattr is slow enough to show
