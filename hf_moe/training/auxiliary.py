"""How the routers' losses join the task's loss.

Where the model computes its own loss, they are added to it, and autograd does the rest. But a Trainer with label
smoothing or a `compute_loss_func`, TRL's trainers and many a subclass compute theirs from the logits or the hidden
states. For those, the hidden states carry the routers' gradient. Nothing in their own gradient tells how the Trainer
scales a micro-batch, and Transformers gives a model no handle on its Trainer, so that is read from the call stack.
"""

import sys
import threading
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from hf_moe.layers import Routing

IGNORE_INDEX = -100


@dataclass
class TrainingCall:
    """What one forward pass in training mode leaves for the model's head and for the callback."""

    routings: list[Routing]
    router_loss: Tensor
    """The balance loss and the z-loss, times their coefficients."""
    carried_weight: Tensor | None = None
    """The gradient that the hidden states will give `router_loss`, if they carry it."""
    own_losses: tuple[Tensor, Tensor] | None = None
    """The head's loss without and with the routers', if it computed one."""

    def add_to(self, task_loss: Tensor, share: Tensor | float = 1.0) -> Tensor:
        """Return the head's loss with `share` of the routers'."""
        loss = task_loss + share * self.router_loss.to(task_loss.device)
        self.own_losses = task_loss.detach(), loss.detach().clone()  # Trainer scales the loss in place
        if self.carried_weight is not None and loss.requires_grad:
            _cancel_if_used(loss, self.carried_weight)
        return loss

    def carry(self, hidden: Tensor, replica: bool) -> Tensor:
        """Under a Trainer, return `hidden` such that a backward pass through it also trains the routers."""
        return self._carry(hidden, replica) if self.router_loss.requires_grad and _under_trainer(replica) else hidden

    @torch.compiler.disable
    def _carry(self, hidden: Tensor, replica: bool) -> Tensor:
        scope = _compute_loss_scope(replica)
        if scope is None:  # a graph that was compiled under a Trainer, and has outlived it
            return hidden
        self.carried_weight = _trainer_weight(scope, self.router_loss, replica)
        return _Carry.apply(hidden, self.router_loss, self.carried_weight)


def label_share(labels: Tensor, shift_labels: Tensor | None, num_items_in_batch: Tensor | int) -> Tensor:
    """This micro-batch's part of the optimiser step, which is how a language-model loss is weighted too."""
    if shift_labels is None:
        shift_labels = labels[..., 1:] if labels.ndim > 1 else labels  # a classifier has one label a row
    count = (shift_labels != IGNORE_INDEX).sum()
    return count / torch.as_tensor(num_items_in_batch, device=count.device).clamp(min=1)


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, router_loss: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.weight.clone(), None


@torch.compiler.disable
def _cancel_if_used(loss: Tensor, weight: Tensor) -> None:
    """Only backward shows whether the Trainer uses the head's loss. It reaches that loss before the hidden states."""

    def cancel(_: Tensor) -> None:
        weight.zero_()

    loss.register_hook(cancel)


@torch.compiler.assume_constant_result  # so that away from a Trainer the model compiles to one graph
def _under_trainer(replica: bool) -> bool:
    return _compute_loss_scope(replica) is not None


def _trainer_weight(scope: dict[str, Any], like: Tensor, replica: bool) -> Tensor:
    """The factor on this micro-batch's mean loss when the Trainer calls backward."""
    trainer, inputs, items = scope["self"], scope.get("inputs") or {}, scope.get("num_items_in_batch")
    labels = inputs.get("labels", scope.get("labels"))  # Trainer moves them from the one to the other
    if items is None or not isinstance(labels, Tensor):
        weight = torch.full_like(like, 1 / getattr(trainer, "current_gradient_accumulation_steps", 1))
    else:
        # Under DataParallel `items` has one entry for each replica.
        weight = label_share(labels, inputs.get("shift_labels"), items).mean().to(like)
        if trainer.args.average_tokens_across_devices:  # `items` counts all ranks' labels, yet gradients are averaged
            weight = weight * trainer.args.world_size
    if replica:
        weight = weight / trainer.args.n_gpu
    scaler = trainer.accelerator.scaler
    return weight if scaler is None else scaler.scale(weight)


def _compute_loss_scope(replica: bool) -> dict[str, Any] | None:
    module = sys.modules.get("transformers.trainer")  # slow to import, and there is no Trainer without it
    # DataParallel runs its replicas on threads of their own.
    thread = threading.main_thread() if replica else None
    return enclosing_call(module.Trainer, "compute_loss", thread) if module else None


def enclosing_call(cls: type, method: str, thread: threading.Thread | None = None) -> dict[str, Any] | None:
    """The variables of the innermost call of `method` on an instance of `cls` that is under way, if one is."""
    frame: FrameType | None = sys._current_frames()[thread.ident or 0] if thread else sys._getframe()
    while frame:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), cls):
            return frame.f_locals
        frame = frame.f_back
    return None
