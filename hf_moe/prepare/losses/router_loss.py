"""The routers' balance loss and z-loss, and how they join the model's own `loss`.

A stock model has a balance loss of its own, which Transformers adds under `output_router_logits` and TRL adds unasked.
That loss is left alone until a `load_balancing_coef` asks for hf_moe's in its place.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hf_moe.compat.models import own_loss_function
from hf_moe.compat.trainer import FindsTrainer, label_share, replaced
from hf_moe.prepare.losses.training_step import PendingLosses, add_to_training_step
from hf_moe.prepare.sites import ForwardPass, Observer

STOCK_COEFFICIENT = "router_aux_loss_coef"
"""The weight of the stock balance loss, on Transformers' MoE heads and on TRL's trainers and their arguments."""


class RouterLoss(FindsTrainer):
    """The routers' losses of one model. It is the child `router_loss` of the backbone, and has no weights.

    Args:
        observer: The observer of the backbone's forward passes.
        config: A converted model's config, whose `moe` then holds the settings and saves them.

    Attributes:
        task_loss: While it is set, the loss that is taken in place of the model's own `loss_function`.
    """

    task_loss: Callable[..., Tensor] | None = None

    def __init__(self, observer: Observer, config: PreTrainedConfig | None = None) -> None:
        super().__init__()
        self.observer, self.config = observer, config
        self._settings = {"balance": "loss", "load_balancing_coef": 0.0, "z_loss_coef": 0.0}
        self.replaces_stock_loss = config is not None
        self._head: Callable[[], Any] | None = None
        self._head_coefficient = 0.0
        self._pending: PendingLosses | None = None
        self._trainer_asks_for_stock_loss = False

    @property
    def settings(self) -> dict[str, Any]:
        """The values of `balance`, `load_balancing_coef` and `z_loss_coef`, by name."""
        return self._settings if self.config is None else self.config.moe

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={self.settings[name]!r}" for name in self._settings)

    def of(self, forward_pass: ForwardPass) -> Tensor | None:
        """Return the losses of a pass times their coefficients, or None for a stock model whose coefficients are 0."""
        settings = self.settings
        coefficients = settings["load_balancing_coef"], settings["z_loss_coef"]
        if forward_pass.router_loss is None and forward_pass.calls and (any(coefficients) or self.config is not None):
            if forward_pass.lost_graph:
                warnings.warn(
                    "Some routers get no gradient from their losses, as their blocks ran without autograd. If that is "
                    "reentrant checkpointing, use the model's own gradient checkpointing, or use_reentrant=False.",
                    stacklevel=1,
                )
            forward_pass.router_loss = forward_pass.losses(settings["balance"]).total(*coefficients)
        return forward_pass.router_loss

    def after(self, task_loss: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Call a model's `loss_function`, and in training add the routers' losses to its result."""
        loss = (self.task_loss or task_loss)(*args, **kwargs)
        if not self.training:
            return loss
        labels = kwargs["labels"] if "labels" in kwargs else args[1] if len(args) > 1 else None
        return self.add_to(loss, labels, kwargs.get("shift_labels"), kwargs.get("num_items_in_batch"))

    def add_to(
        self,
        task_loss: Tensor,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        """Return the task's loss plus the routers', which count by the micro-batch's share of the labels."""
        forward_pass = self.observer.last
        router_loss = None if forward_pass is None else self.of(forward_pass)
        if forward_pass is None or router_loss is None:
            return task_loss
        router_loss = router_loss.to(task_loss.device)
        if shift_labels is None and labels is not None:
            shift_labels = labels[..., 1:]
        if num_items_in_batch is not None and shift_labels is not None:
            router_loss = router_loss * label_share(shift_labels, num_items_in_batch).to(task_loss.device)
        if self._pending is not None and router_loss.requires_grad:
            router_loss = self._pending.for_models_loss(router_loss)
        loss = task_loss + router_loss
        forward_pass.own_losses = task_loss.detach(), loss.detach().clone()  # the Trainer scales the loss in place
        return loss

    def replace_stock_loss(self, model: PreTrainedModel) -> None:
        """From now on, keep the balance loss whose weight comes from the config of `model` out of its training."""
        if self.replaces_stock_loss:
            return
        self.replaces_stock_loss = True
        if hasattr(model, STOCK_COEFFICIENT):
            self._head, self._head_coefficient = weakref.ref(model), getattr(model, STOCK_COEFFICIENT)
            self.train(self.training)
        elif model.base_model is not model:
            model.base_model.register_forward_hook(_detach_router_logits)

    def train(self, mode: bool = True) -> "RouterLoss":
        if self._head is not None and (head := self._head()) is not None:
            setattr(head, STOCK_COEFFICIENT, 0.0 if mode else self._head_coefficient)
        return super().train(mode)

    def meet(self, trainer: Any) -> None:
        if self.config is not None and trainer.args.use_liger_kernel:
            raise ValueError(
                f"use_liger_kernel=True would do nothing: Liger does not know model_type={self.config.model_type!r}. "
                "Leave it out, or train the stock model that `hf-moe export` writes."
            )
        add_to_training_step(trainer, self)

    @contextmanager
    def during_step(self, trainer: Any) -> Iterator[PendingLosses]:
        """Collect the losses of the passes that one call of `trainer.training_step` makes."""
        pending, asked = PendingLosses(self.of), getattr(trainer.args, STOCK_COEFFICIENT, None)
        if asked and (ours := self.settings["load_balancing_coef"]):
            warnings.warn(
                f"Two balance losses are trained: the trainer's, with {STOCK_COEFFICIENT}={asked}, and hf_moe's, with "
                f"load_balancing_coef={ours}. For one of them, leave the other's weight out.",
                stacklevel=1,
            )
        with ExitStack() as stack:
            stack.enter_context(replaced(self, "_pending", pending))
            stack.enter_context(replaced(self, "_trainer_asks_for_stock_loss", bool(asked)))
            # With no weight in its arguments, TRL has taken the config's.
            if self.replaces_stock_loss and asked is None and hasattr(trainer, STOCK_COEFFICIENT):
                stack.enter_context(replaced(trainer, STOCK_COEFFICIENT, 0.0))
            self.observer.listeners.append(pending)
            stack.callback(self.observer.listeners.remove, pending)
            yield pending
        pending.warn_if_untrained()

    # The reference to the head is weak so that `del model` frees its memory at once.
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_head": self._head and self._head(), "_pending": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_head": None if state["_head"] is None else weakref.ref(state["_head"])})


def set_router_losses(model: PreTrainedModel, observer: Observer, coefficients: dict[str, float]) -> None:
    """Give the routers of `model` the losses that `coefficients` name, and keep the others' weights as they are."""
    backbone = model.base_model
    if not hasattr(backbone, "router_loss"):
        backbone.router_loss = RouterLoss(observer).train(backbone.training)
        if backbone is not model:
            model.loss_function = partial(backbone.router_loss.after, own_loss_function(model))
    backbone.router_loss.settings.update(coefficients)
    if "load_balancing_coef" in coefficients:
        backbone.router_loss.replace_stock_loss(model)


def _detach_router_logits(backbone: Any, _: tuple, output: Any) -> None:
    """Take the gradient from the balance loss of a head that reads its weight from the config, which is saved."""
    wanted = not backbone.training or backbone.router_loss._trainer_asks_for_stock_loss
    if not wanted and getattr(output, "router_logits", None):
        output["router_logits"] = tuple(logits.detach() for logits in output.router_logits)
