"""Adding the routers' losses to whatever loss a Trainer makes.

A Trainer may scale the model's loss, mix it with others or ignore it, and only its call of `accelerator.backward` shows
the final loss. So the routers' losses are added there, with the weight of the micro-batch, and the model's `loss` keeps
just their value. The loss scale of fp16 and of DeepSpeed then covers them too.
"""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_moe.compat.autograd import backward_keeps_graph
from hf_moe.compat.trainer import micro_batch_weight, replaced
from hf_moe.prepare.sites import ForwardPass


class PendingLosses:
    """The routers' losses of one model's forward passes within a call of `training_step`, until they are added.

    Args:
        loss_of: Returns the routers' weighted losses for a pass, or None if there are none.
    """

    def __init__(self, loss_of: Callable[[ForwardPass], Tensor | None]) -> None:
        self._loss_of = loss_of
        self._passes: list[ForwardPass] = []
        self._in_models_loss = self._lost_a_pass = False
        self.in_backward = False

    def append(self, forward_pass: ForwardPass) -> None:
        """Take note of a training pass. The observer calls this, as it would on a list."""
        if self._loss_of(forward_pass) is not None:
            self._passes.append(forward_pass)
            self._forget_when_freed(forward_pass)

    @torch.compiler.disable
    def _forget_when_freed(self, forward_pass: ForwardPass) -> None:
        """Drop the pass if a gradient that the step takes early, as adversarial training does, frees its graph."""
        weak_self, weak_pass = weakref.ref(self), weakref.ref(forward_pass)  # the graph would keep both alive

        def forget(_: Tensor) -> None:
            if (pending := weak_self()) and not backward_keeps_graph() and (freed := weak_pass()) in pending._passes:
                pending._passes.remove(freed)
                pending._lost_a_pass = True

        weights = [call.observed.weights for _, call in forward_pass.calls]
        if trained := [one for one in weights if one is not None and one.requires_grad]:
            trained[-1].register_hook(forget)

    @torch.compiler.disable
    def for_models_loss(self, router_loss: Tensor) -> Tensor:
        """Return a copy of `router_loss` that has no gradient in `accelerator.backward`, which adds the loss itself."""
        self._in_models_loss = True
        copy = router_loss.clone()
        copy.register_hook(lambda gradient: torch.zeros_like(gradient) if self.in_backward else gradient)
        return copy

    def take(self) -> Tensor | None:
        """Return the mean loss of the passes since the last backward pass, or None if there is nothing to train."""
        losses = [one.router_loss for one in self._passes if one.router_loss is not None]
        self.clear()
        trained = [loss.to(losses[0].device) for loss in losses if loss.requires_grad]
        return torch.stack(trained).mean() if trained else None

    def clear(self) -> None:
        """Drop the passes since the last backward pass, whose update has been given up."""
        self._passes, self._lost_a_pass = [], False

    def warn_if_untrained(self) -> None:
        """Warn, as the step ends, if some losses reached neither `accelerator.backward` nor the model's own loss."""
        if (self._lost_a_pass or self.take() is not None) and not self._in_models_loss:
            warnings.warn(
                "The routers' losses were not trained: training_step ran the model, but did not pass a loss to "
                "self.accelerator.backward afterwards. Call that, or add moe_losses(model).total(...) yourself.",
                stacklevel=1,
            )


class Member(Protocol):
    """The routers' losses of one model. A Trainer may train several models."""

    def during_step(self, trainer: Any) -> AbstractContextManager[PendingLosses]: ...


def add_to_training_step(trainer: Any, member: Member) -> None:
    """Have `trainer` add the losses of `member` in each `training_step`. Calling this again changes nothing."""
    if not isinstance(vars(trainer).get("training_step"), _TrainingStep):
        trainer.training_step = _TrainingStep(trainer)
    trainer.training_step.members.add(member)


class _TrainingStep:
    """Stands in for one Trainer's `training_step`, and so sees each micro-batch and its backward pass."""

    def __init__(self, trainer: Any) -> None:
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._trainer = weakref.ref(trainer)
        self._patched = vars(trainer).get("training_step")

    def __reduce__(self) -> tuple[Any, ...]:  # a copy of the Trainer meets its model anew
        trainer: Any = self._trainer()
        return partial, (type(trainer).training_step, trainer)

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer: Any = self._trainer()
        weight = micro_batch_weight(trainer, inputs, args[0] if args else kwargs.get("num_items_in_batch"))
        with ExitStack() as stack:
            pending = [stack.enter_context(member.during_step(trainer)) for member in self.members]
            backward = partial(_backward, trainer.accelerator.backward, pending, weight)
            stack.enter_context(replaced(trainer.accelerator, "backward", backward))
            training_step = self._patched or partial(type(trainer).training_step, trainer)
            return training_step(model, inputs, *args, **kwargs)


def _backward(
    backward: Callable[..., None], pending: list[PendingLosses], weight: Tensor | float, loss: Tensor, **kwargs: Any
) -> None:
    weight = weight.to(loss.device) if isinstance(weight, Tensor) else weight
    with ExitStack() as stack:
        for losses in pending:
            stack.enter_context(replaced(losses, "in_backward", True))
            if (router_loss := losses.take()) is not None:
                loss = loss + weight * router_loss.to(loss.device)
        backward(loss, **kwargs)
