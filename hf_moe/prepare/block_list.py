"""Makes `model.train()` cheap for a model that is training already.

A Trainer calls it before every micro-batch, while the GPU waits. torch then sets the mode of each module, and a large
MoE with adapters has thousands.
"""

from typing import Self

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_moe.compat.subclassing import are_settled_in


class BlockList(nn.ModuleList):
    """A model's list of blocks, which sets their mode only if that could change something."""

    def train(self, mode: bool = True) -> Self:
        if self.training is mode and are_settled_in(mode, self):
            return self
        return super().train(mode)


def use_block_lists(model: nn.Module) -> None:
    """Turn each plain list of blocks in `model` into a `BlockList`, in place."""
    for module in model.modules():
        if type(module) is nn.ModuleList and any(isinstance(block, GradientCheckpointingLayer) for block in module):
            module.__class__ = BlockList
