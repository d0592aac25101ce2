"""Reaching Transformers' Trainer, which hands itself to neither its model nor its callbacks."""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

IGNORE_INDEX = -100


def running_trainer() -> Any:
    """The Trainer that this thread is building or training, or None. It is found on the stack, by its type.

    One that has yet to build its Accelerator does not count.
    """
    module = sys.modules.get("transformers.trainer")  # slow to import, and there is no Trainer without it
    # Not this frame: holding itself, it would keep every caller's locals, such as gradients, until a collection.
    frame: FrameType | None = sys._getframe(1)
    while module and frame:
        if frame.f_code.co_name in ("__init__", "train"):
            for value in frame.f_locals.values():
                if isinstance(value, getattr(module, "Trainer", ())) and hasattr(value, "is_fsdp_enabled"):
                    return value
        frame = frame.f_back
    return None


class MeetsTrainer(nn.Module):
    """A module that is introduced to any Trainer of a model around it, before the first batch is drawn.

    Until then a Trainer calls nothing that would reach through wrappers such as PEFT's, except that it lists the
    model's modules: as it is built, and again to clear their gradients.
    """

    def meet(self, trainer: Any) -> None:
        """Called many times, and first while `trainer` is only half built."""
        raise NotImplementedError

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling() and (trainer := running_trainer()):
            self.meet(trainer)
        return super().named_modules(*args, **kwargs)


def label_share(labels: Tensor, num_items_in_batch: Tensor | int) -> Tensor:
    """A micro-batch's part of the optimiser step, from its shifted `labels`. A language-model loss is weighted so."""
    count = (labels != IGNORE_INDEX).sum()
    # Under DataParallel the total comes once for each replica.
    return count / torch.as_tensor(num_items_in_batch, device=count.device).flatten()[0].clamp(min=1)


def micro_batch_weight(trainer: Any, batch: Any, num_items_in_batch: Tensor | int | None) -> Tensor | float:
    """The factor that the stock Trainer puts on the mean loss of this micro-batch, before it calls backward."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if num_items_in_batch is None or not isinstance(labels, Tensor):
        return 1 / getattr(trainer, "current_gradient_accumulation_steps", 1)
    shifted = batch.get("shift_labels", labels[..., 1:] if trainer._loss_shifts_labels else labels)
    share = label_share(shifted, num_items_in_batch)
    if trainer.args.average_tokens_across_devices:  # all ranks' labels were counted, yet gradients are averaged
        return share * (trainer.accelerator.num_processes // trainer.get_tp_size())
    return share / max(trainer.args.n_gpu, 1)
