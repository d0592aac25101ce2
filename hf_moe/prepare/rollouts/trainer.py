"""`JoinedLoss`, which stands in for the `compute_loss` of one `GRPOTrainer`, and the rule for a user's own trainer."""

import gc
import logging
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_moe.compat.grpo import Scores, logged_figures, score, scored_as, takes_trls_steps
from hf_moe.compat.trainer import AttachesItself, replaced
from hf_moe.prepare.memory import free_bytes
from hf_moe.prepare.replay.grpo import DIFFERING_CHOICES, RoutingReplayMixin
from hf_moe.prepare.rollouts.batches import MicroBatch, count_tokens, into_passes, join
from hf_moe.prepare.sites import Observer, base_model_of, losses
from hf_moe.prepare.unpadding import skips_padding

logger = logging.getLogger(__name__)

SERVED_DEVICES = ("cuda",)
"""Elsewhere a user's trainer is left alone: a longer pass is no quicker, and one that is too long kills the process."""
MOST_TOKENS = 32768
"""A longer pass is no quicker for each token."""
HIDDEN_STATES_IN_A_BLOCK = 64
"""The backward pass of a checkpointed block holds up to this many times its input, beside the inputs of all blocks."""
USABLE_SHARE_OF_MEMORY = 0.5
"""The rest is left to the head, the gradients and the optimizer's state, which the first update has yet to allocate."""


class Limit(Protocol):
    """The most tokens that a pass may join. It is lowered when a pass runs out of memory."""

    most_pass_tokens: int


def joining_obstacle(arguments: TrainingArguments) -> str | None:
    """Return why a GRPOTrainer with these `arguments` must take each micro-batch alone, as a clause, or None."""
    if arguments.world_size > 1:
        return "TRL's ranks exchange their figures in each pass"
    if getattr(arguments, "use_adaptive_entropy", False):
        return "use_adaptive_entropy follows the micro-batches one by one"
    if "lomo" in arguments.optim:
        return "its optimizer steps inside each backward pass"
    return None


def join_if_it_pays(trainer: Any) -> None:
    """Have a user's GRPOTrainer join its micro-batches, if its model is compiled. Calling this again is harmless."""
    if not ("compute_loss" in vars(trainer) or isinstance(trainer, AttachesItself)) and takes_trls_steps(trainer):
        trainer.compute_loss = JoinedLoss(trainer)


@dataclass
class _EstimatedLimit:
    most_pass_tokens: int

    @classmethod
    def of(cls, trainer: Any) -> "_EstimatedLimit":
        """Size the passes of a user's trainer by the memory that is free now. A limit of 0 joins nothing."""
        if not _suits_joining(trainer):
            return cls(0)
        inner: Any = base_model_of(trainer.model)
        config = inner.config.get_text_config()
        for_a_token = config.hidden_size * inner.dtype.itemsize * (config.num_hidden_layers + HIDDEN_STATES_IN_A_BLOCK)
        return cls(min(int(USABLE_SHARE_OF_MEMORY * free_bytes(trainer.args.device) / for_a_token), MOST_TOKENS))


def _suits_joining(trainer: Any) -> bool:
    arguments = trainer.args
    inner: Any = base_model_of(trainer.model)
    observer = getattr(inner.base_model, "moe_observer", None)
    if observer is None or not observer.blocks.is_compiled or arguments.device.type not in SERVED_DEVICES:
        return False
    is_wrapped = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or arguments.torch_compile
    if is_wrapped or arguments.n_gpu > 1 or arguments.neftune_noise_alpha or joining_obstacle(arguments):
        return False
    if not all(getattr(site.block, "gradient_checkpointing", False) for site in observer.sites):
        return False  # The estimate of a pass's memory holds only under checkpointing.
    balance = inner.base_model.router_loss.settings["balance"]
    return skips_padding(trainer.model) and losses.joining_obstacle(observer.sites, balance) is None


class JoinedLoss:
    """Keeps an update's micro-batches until its last, and then runs all their forward and backward passes.

    The loss that it returns has the right value and no gradient, so the Trainer's own backward pass does nothing.

    Args:
        trainer: A `GRPOTrainer`. The reference to it is weak, so that `del trainer` frees its model at once.
        is_own_limit: Whether the trainer is a `Limit`. Otherwise one is estimated at the first update.
    """

    def __init__(self, trainer: Any, is_own_limit: bool = False) -> None:
        self._trainer, self._is_own_limit = weakref.ref(trainer), is_own_limit
        self._estimate: Limit | None = None
        self._waiting: list[dict[str, Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._trainer(), self._is_own_limit)

    def __call__(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        trainer: Any = self._trainer()
        accumulates = trainer.is_in_train and trainer.model.training and trainer.args.gradient_accumulation_steps > 1
        if not (accumulates and self._limit(trainer).most_pass_tokens):
            return type(trainer).compute_loss(trainer, model, inputs, *args, **kwargs)
        self._waiting.append(inputs)
        if not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=trainer.args.device, requires_grad=True)
        # Any earlier ones belong to an update that was interrupted.
        waiting, self._waiting = self._waiting[-trainer.current_gradient_accumulation_steps :], []
        return _take_update(trainer, model, [*map(MicroBatch.of, waiting)], self._limit(trainer)).requires_grad_()

    def _limit(self, trainer: Any) -> Limit:
        if self._is_own_limit:
            return trainer
        self._estimate = self._estimate or _EstimatedLimit.of(trainer)
        return self._estimate


def _take_update(trainer: Any, model: nn.Module, micro_batches: list[MicroBatch], limit: Limit) -> Tensor:
    """Return the sum of the losses, once their gradients are there. If memory runs out, start again with less."""
    figures = logged_figures(trainer)
    counts = {name: len(values) for name, values in figures.items()}
    while True:
        passes = into_passes(micro_batches, limit.most_pass_tokens)
        try:
            return torch.stack([_take_pass(trainer, model, part) for part in passes]).sum()
        except torch.OutOfMemoryError:
            joined = [count_tokens(part) for part in passes if len(part) > 1]
            if not joined:
                raise
        # This stands outside the `except` block, whose traceback would hold on to the failed pass's tensors.
        limit.most_pass_tokens = 2 * max(joined) // 3
        logger.warning(
            f"A pass of {max(joined):,} tokens of rollouts ran out of memory. The same rollouts are taken again, in "
            f"passes of up to {limit.most_pass_tokens:,} tokens."
        )
        for name, values in figures.items():
            if name != DIFFERING_CHOICES:  # That is measured once in an update.
                del values[counts.get(name, 0) :]
        model.zero_grad()
        _observer_of(trainer).discard_passes()
        gc.collect()


def _take_pass(trainer: Any, model: nn.Module, micro_batches: Sequence[MicroBatch]) -> Tensor:
    """Run forward and backward over these micro-batches, and return the sum of their losses."""
    loss_of = partial(type(trainer).compute_loss, trainer, model)
    if len(micro_batches) == 1:
        loss = loss_of(micro_batches[0].inputs)
    else:
        loss = torch.zeros((), device=trainer.args.device)
        for batch, scores in zip(micro_batches, _score_together(trainer, model, micro_batches), strict=True):
            with scored_as(trainer, scores):
                loss = loss + loss_of(batch.inputs)
    trainer.accelerator.backward(loss)
    return loss.detach()


def _score_together(trainer: Any, model: nn.Module, micro_batches: Sequence[MicroBatch]) -> list[Scores]:
    """Run the model once, and return what a pass over each micro-batch would have given."""
    observer, batch = _observer_of(trainer), join(micro_batches)
    lengths = [part.tokens for part in micro_batches]
    shapes = [part.inputs["completion_ids"].shape for part in micro_batches]
    rows = [count for count, _ in shapes]
    with ExitStack() as stack:
        # The routers' losses of the pass will be weighted like those of one micro-batch, so they must be the sum.
        stack.enter_context(replaced(observer, "micro_batches", losses.MicroBatches(lengths, [1.0] * len(lengths))))
        if isinstance(trainer, RoutingReplayMixin):
            stack.enter_context(trainer.replaying_routes_of(batch))
        whole = score(trainer, model, batch)
    balances = _stock_balance_losses(trainer, lengths) if trainer.aux_loss_enabled else [None] * len(lengths)
    parts = zip(whole.log_probabilities.split(rows), whole.entropies.split(rows), balances, shapes, strict=True)
    return [Scores(logps[:, :width], entropy[:, :width], balance) for logps, entropy, balance, (_, width) in parts]


def _stock_balance_losses(trainer: Any, lengths: list[int]) -> list[Any]:
    """Return the balance loss that TRL takes from Transformers, for each micro-batch of the last pass."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    forward_pass: Any = _observer_of(trainer).last
    logits = torch.stack([layer.to(trainer.args.device) for layer in forward_pass.logits()])
    top_k = trainer.model.config.get_text_config().num_experts_per_tok
    # That loss pools the tokens of all layers, so it takes them as one layer, in a fraction of the launches.
    parts = logits[:, : sum(lengths)].split(lengths, dim=1)
    with trainer.accelerator.autocast():
        return [load_balancing_loss_func((part.flatten(0, 1),), logits.shape[2], top_k) for part in parts]


def _observer_of(trainer: Any) -> Observer:
    inner: Any = base_model_of(trainer.model)
    return inner.base_model.moe_observer
