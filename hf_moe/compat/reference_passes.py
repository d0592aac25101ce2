"""Switching a model to its reference and back, without walking its modules.

TRL does this round every reference pass, through PEFT and Transformers, which walk all modules a dozen times. With 48
blocks that takes 0.1 s, during which the GPU waits. The private names here hold in PEFT 0.21 and 0.22.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_moe.compat.trainer import replaced


class ReferenceSwitches:
    """Stands in for two of TRL's context managers, for one `model` whose modules no longer change.

    They serve passes without gradients only, since they leave each weight's `requires_grad` as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._adapted = [module for module in modules if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]
        self._blocks = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]

    @contextmanager
    def use_adapter(self, model: nn.Module, adapter_name: str | None) -> Iterator[None]:
        """Have the model compute with the adapter of this name, or with none."""
        with ExitStack() as stack:
            for layer in self._adapted:
                if adapter_name is None:
                    stack.enter_context(replaced(layer, "_disable_adapters", True))
                else:
                    stack.enter_context(replaced(layer, "_active_adapter", [adapter_name]))
            yield

    @contextmanager
    def disable_gradient_checkpointing(self, *_: object) -> Iterator[None]:
        """Have no block be checkpointed."""
        with ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(replaced(block, "gradient_checkpointing", False))
            yield
