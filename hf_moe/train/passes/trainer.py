"""`JoinedPasses`: the mixin by which a Trainer takes an update's micro-batches together."""

import gc
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from hf_moe.compat.trainer import replaced
from hf_moe.prepare.sharding import is_sharded
from hf_moe.prepare.sites import Observer, base_model_of, observe
from hf_moe.train.passes.joining import Tokens, divide, join, sum_of_means
from hf_moe.train.passes.sizing import PassSize

logger = logging.getLogger(__name__)

SHRINKAGE = 0.8
"""After a pass has run out of memory, the limit becomes this share of its tokens."""
_STATE_KEY = "JoinedPasses"
_GRADIENT_BUCKET_BYTES = 2**26

TrainingStep = Callable[[nn.Module, dict[str, Tensor], Any], Tensor]


def saved_limit(checkpoint: Path) -> int | None:
    """Return the most tokens in a pass of the run that wrote the complete `checkpoint`, if it joined any."""
    match json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()):
        case {"stateful_callbacks": {"JoinedPasses": {"tokens": int(tokens)}}}:
            return tokens
    return None


class JoinedPasses(Trainer):
    """A mixin for a Trainer whose loss is a sum over labelled tokens. It goes after `AttachesItself` among the bases.

    The Trainer still draws micro-batches and calls `training_step` for each. Those calls do nothing until the update's
    last, which runs them all, joined. So the data's order, the count of steps and resuming stay as they are.
    So do the labels' weights: Transformers' vision-language classes ask for a mean over each micro-batch.

    Args:
        pass_size: The plan's. A resumed run takes the limit from its checkpoint, so that it repeats the passes of an
            unbroken one, unless the recipe sets another or the plan has found less room.
    """

    def __init__(self, *arguments: Any, pass_size: PassSize, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._pass_size = pass_size
        self._micro_batches: list[dict[str, Tensor]] = []

    @property
    def most_pass_tokens(self) -> int:
        """The present limit. It is kept in the Trainer's state, which each checkpoint holds."""
        planned, saved = self._pass_size.most_tokens, self.state.stateful_callbacks.get(_STATE_KEY)
        if saved is None or (saved["planned"] != planned if self._pass_size.is_asked else saved["tokens"] > planned):
            saved = self.state.stateful_callbacks[_STATE_KEY] = {"planned": planned, "tokens": planned}
        return saved["tokens"]

    @most_pass_tokens.setter
    def most_pass_tokens(self, tokens: int) -> None:
        self.state.stateful_callbacks[_STATE_KEY]["tokens"] = tokens

    def train(self, *arguments: Any, **options: Any) -> Any:
        if self._pass_size.most_tokens is None:
            return super().train(*arguments, **options)
        # The routers' losses are added by a wrapper of this instance's method, which has to see each joined pass.
        with replaced(self, "training_step", partial(self._step_at_the_last_micro_batch, self.training_step)):
            return super().train(*arguments, **options)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        self._micro_batches, label_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        return self._micro_batches, label_count

    @cached_property
    def _observer(self) -> Observer:
        return observe(self.model, type(self).__name__)

    def _step_at_the_last_micro_batch(
        self, step: TrainingStep, model: nn.Module, inputs: dict[str, Tensor], label_count: Any = None
    ) -> Tensor:
        if inputs is not self._micro_batches[-1]:
            return torch.zeros((), device=self.args.device)
        micro_batches = [Tokens.of(batch) for batch in self._micro_batches]
        lengths = [len(tokens.ids) for tokens in micro_batches]
        if is_sharded(self.model):  # The ranks exchange tokens in each pass, so none can try again by itself.
            return self._run_passes(step, model, micro_batches, self._agree_on_passes(lengths), label_count)

        # Under DDP too a rank may have to try again by itself, so the gradients are averaged only when all are there.
        with self.accelerator.no_sync(model) if isinstance(model, DistributedDataParallel) else nullcontext():
            loss = self._run_passes_that_fit(step, model, micro_batches, label_count)
        if isinstance(model, DistributedDataParallel):
            _average_gradients(model)
        return loss

    def _run_passes_that_fit(
        self, step: TrainingStep, model: nn.Module, micro_batches: list[Tokens], label_count: Any
    ) -> Tensor:
        """Take the update, and start it again with shorter passes whenever one runs out of memory."""
        lengths = [len(tokens.ids) for tokens in micro_batches]
        while True:
            passes = divide(lengths, self.most_pass_tokens)
            try:
                return self._run_passes(step, model, micro_batches, passes, label_count)
            except torch.OutOfMemoryError:
                joined = [sum(lengths[part]) for part in passes if part.stop - part.start > 1]
                if not joined:
                    raise
            # This stands outside the `except` block, whose traceback would hold on to the failed pass's tensors.
            self.most_pass_tokens = int(SHRINKAGE * max(joined))
            logger.warning(
                f"A pass of {max(joined):,} tokens ran out of memory. The update is taken again, and passes now join "
                f"up to {self.most_pass_tokens:,} tokens."
            )
            model.zero_grad()  # The failed backward pass may have added some of its gradients.
            self._observer.discard_passes()
            gc.collect()

    def _run_passes(
        self, step: TrainingStep, model: nn.Module, micro_batches: list[Tokens], passes: list[slice], label_count: Any
    ) -> Tensor:
        losses, backbone = [], base_model_of(self.model).base_model  # type: ignore[union-attr]
        for part in passes:
            inputs, joined = join(micro_batches[part])
            is_last, task_loss = part is passes[-1], None
            if label_count is None:
                # The Trainer then takes the mean of the micro-batches' means, and itself divides by their number.
                task_loss = partial(sum_of_means, micro_batches[part])
                joined = joined._replace(weights=[1.0] * len(joined.weights))
            with (
                nullcontext() if is_last else self.accelerator.no_sync(model),
                replaced(self._observer, "micro_batches", joined if len(joined.lengths) > 1 else None),
                replaced(backbone.router_loss, "task_loss", task_loss),
            ):
                losses.append(step(model, inputs, label_count))
        return torch.stack(losses).sum()

    def _agree_on_passes(self, lengths: Sequence[int]) -> list[slice]:
        """Return the same passes on every rank: those that fit the longest micro-batches into the lowest limit."""
        figures = self.accelerator.gather(torch.tensor([[self.most_pass_tokens, *lengths]], device=self.args.device))
        return divide(figures[:, 1:].amax(0).tolist(), int(figures[:, 0].min()))


def _average_gradients(model: DistributedDataParallel) -> None:
    """Do what DDP does in a backward pass that it synchronises: average the gradients, a bucket at a time."""
    buckets: list[list[Tensor]] = []
    for weight in model.parameters():
        if weight.requires_grad:
            weight.grad = gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            bucket = buckets[-1] if buckets else []
            has_room = sum(other.nbytes for other in bucket) < _GRADIENT_BUCKET_BYTES
            if bucket and has_room and bucket[0].dtype == gradient.dtype:
                bucket.append(gradient)
            else:
                buckets.append([gradient])
    for bucket in buckets:
        flat = torch.cat([gradient.flatten() for gradient in bucket]).div_(model.process_group.size())
        distributed.all_reduce(flat, group=model.process_group)
        for gradient, mean in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(mean.view_as(gradient))
