"""Deciding, before the weights load, whether a run joins its micro-batches."""

import inspect
from typing import Any, NamedTuple, Self

from accelerate import PartialState
from transformers import TrainingArguments

from hf_moe.prepare.sites import base_model_of, find_moe
from hf_moe.prepare.sites.losses import joining_obstacle
from hf_moe.prepare.unpadding import unpadding_obstacle
from hf_moe.train.model.planning import ModelPlan

MOST_TOKENS_ON_A_GPU, MOST_TOKENS_ELSEWHERE = 32768, 2048
"""A longer pass is no quicker for each token."""


class PassSize(NamedTuple):
    """How a run's updates are cut into passes."""

    most_tokens: int | None
    """The most tokens that are joined in one pass, or None if each micro-batch is a pass."""
    manner: str
    """How passes are made, in words for the console."""
    is_asked: bool = False
    """Whether the recipe has set the limit."""
    reason: str | None = None
    """Why the limit is what it is, unless that is the free memory."""

    @property
    def description(self) -> str:
        """All of that in one line."""
        limit = None if self.most_tokens is None else f"up to {self.most_tokens:,} tokens"
        return ", ".join(filter(None, (self.manner, limit, self.reason)))

    def up_to(self, most_tokens: int, reason: str | None = None) -> Self:
        """Return these passes with another limit."""
        return self._replace(most_tokens=most_tokens, reason=reason)


def plan_passes(plan: ModelPlan, arguments: TrainingArguments, asked: int | None, on_gpu: bool) -> PassSize:
    """Return the passes of a run if memory were no object. `asked` is the recipe's `max_pass_tokens`."""
    model, count = plan.outline, arguments.gradient_accumulation_steps
    if obstacle := unpadding_obstacle(model):
        return _one_at_a_time(asked, f"one padded micro-batch at a time, since {obstacle}")
    if count == 1:
        return _one_at_a_time(asked, "one micro-batch an update, without padding")
    if obstacle := _joining_obstacle(model, arguments):
        return _one_at_a_time(asked, f"one micro-batch at a time, without padding, since {obstacle}")

    if asked == 0:
        return PassSize(None, "one micro-batch at a time, without padding, as max_pass_tokens says")
    joins = f"the {count} micro-batches of an update are joined without padding"
    if asked is not None:
        return PassSize(asked, joins, is_asked=True, reason="as max_pass_tokens says")
    return PassSize(MOST_TOKENS_ON_A_GPU if on_gpu else MOST_TOKENS_ELSEWHERE, joins)


def _one_at_a_time(asked: int | None, description: str) -> PassSize:
    if asked:
        raise ValueError(f"max_pass_tokens={asked} cannot apply, as the run takes {description}. Remove it.")
    return PassSize(None, description)


def _joining_obstacle(model: Any, arguments: TrainingArguments) -> str | None:
    for key in ("deepspeed", "fsdp", "torch_compile", "neftune_noise_alpha"):
        if getattr(arguments, key):
            return f"{key} works on each micro-batch"
    if arguments.n_gpu > 1:
        return "DataParallel divides each among the GPUs (start the run with `accelerate launch`)"
    if (launcher := PartialState().distributed_type.value) in ("DEEPSPEED", "FSDP"):
        return f"the launcher's {launcher} works on each micro-batch"
    inner: Any = base_model_of(model)
    takes_keywords = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(inner.forward).parameters.values())
    is_mean = not getattr(inner, "accepts_loss_kwargs", takes_keywords)
    if is_mean and (arguments.label_smoothing_factor or not (takes_keywords and _calls_loss_function(type(inner)))):
        return "the loss is a mean over each micro-batch"
    return joining_obstacle(find_moe(model), inner.base_model.router_loss.settings["balance"])


def _calls_loss_function(model_class: type) -> bool:
    """Return whether a model leaves its loss to `loss_function`, where a joined pass can weight the labels."""
    forwards = (vars(cls)["forward"] for cls in model_class.__mro__ if "forward" in vars(cls))
    return any("self.loss_function(" in inspect.getsource(forward) for forward in forwards)
