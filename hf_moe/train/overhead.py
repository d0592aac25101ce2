"""Sparing the host what the Trainer repeats at every update, while the GPU waits.

That is mostly walks over the model's modules. A large MoE with adapters has thousands, so each walk takes milliseconds.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from hf_moe.compat.trainer import replaced


class LessOverhead(Trainer):
    """A mixin for any Trainer, for a run in which nothing else changes the model's modules or their mode."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._while_training = ExitStack()
        self._has_set_the_mode = False

    def train(self, *arguments: Any, **options: Any) -> Any:
        if not (self.is_fsdp_enabled or self.is_deepspeed_enabled):  # These exchange the parameters as they go.
            self.add_callback(_ListParametersOnce(self._while_training))
        # Autograd would hand each backward pass to a thread for the GPU, which gains nothing with one GPU a process.
        with self._while_training, torch.autograd.set_multithreading_enabled(self.args.n_gpu > 1):
            return super().train(*arguments, **options)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Take a pass, without switching a model to training mode that is in it already."""
        with ExitStack() as stack:
            if self._has_set_the_mode and self.model.training:  # A wrapper may start in another mode than its model.
                stack.enter_context(replaced(model, "train", lambda: model))
            self._has_set_the_mode = True
            return super().training_step(model, inputs, num_items_in_batch)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Return the Trainer's own estimate, without counting the parameters again. GRPO's rows have no ids."""
        return inputs["input_ids"].numel() * self._operations_for_a_token if "input_ids" in inputs else 0

    @cached_property
    def _operations_for_a_token(self) -> int:
        return super().floating_point_ops({"input_ids": torch.zeros(1)})


class _ListParametersOnce(TrainerCallback):
    """Has `model.parameters()`, by which the Trainer clips and clears gradients, read a list until training ends."""

    def __init__(self, while_training: ExitStack) -> None:
        self._while_training = while_training

    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        weights = list(model.parameters())

        def parameters(recurse: bool = True) -> Iterator[nn.Parameter]:
            return iter(weights) if recurse else type(model).parameters(model, recurse)

        self._while_training.enter_context(replaced(model, "parameters", parameters))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._while_training.close()
