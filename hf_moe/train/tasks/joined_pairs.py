"""`JoinedPairs`: the mixin by which TRL's DPOTrainer takes an update's micro-batches together."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hf_moe.compat.trainer import replaced
from hf_moe.prepare.sites import base_model_of
from hf_moe.prepare.unpadding.pictures import PICTURE_INPUTS, TOKEN_TYPES
from hf_moe.train.model.planning import ModelPlan
from hf_moe.train.passes import JoinedPasses
from hf_moe.train.passes.trainer import TrainingStep

_OVER_A_BATCH = {"aot", "aot_unpaired", "sft"}  # These losses sort a batch's pairs, or average over its tokens.


class _Pairs(NamedTuple):
    """One micro-batch: its real tokens, and TRL's inputs. In each of those the chosen rows precede the rejected."""

    ids: Tensor
    inputs: dict[str, Tensor]

    def size(self) -> int:
        return len(self.inputs["input_ids"]) // 2


class JoinedPairs(JoinedPasses):
    """`JoinedPasses` for a loss that is a mean over pairs.

    The mean over n micro-batches of one size, times n, is the sum of their means. So the gradient stays as it is.
    """

    _joined = 1

    @staticmethod
    def obstacle(plan: ModelPlan, arguments: Any) -> str | None:
        """Return why joining would change what a run learns, as a clause for the console, or None."""
        if losses := sorted(_OVER_A_BATCH.intersection(arguments.loss_type)):
            return f"the loss {losses[0]} is taken over each micro-batch"
        if arguments.world_size > 1:
            return "TRL's ranks exchange their figures in each pass"
        inner: Any = base_model_of(plan.outline)
        settings = inner.base_model.router_loss.settings
        if settings["load_balancing_coef"] or settings["z_loss_coef"]:
            return "the routers' losses are taken over each micro-batch"
        return None

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        """Return the sum of the losses of the micro-batches in this pass."""
        loss = super().compute_loss(*arguments, **options)
        return loss if self._joined == 1 else self._joined * loss

    def _step_at_the_last_micro_batch(
        self, step: TrainingStep, model: nn.Module, inputs: dict[str, Tensor], label_count: Any = None
    ) -> Tensor:
        if inputs is not self._micro_batches[-1]:
            return torch.zeros((), device=self.args.device)
        micro_batches: Any = [
            _Pairs(batch["input_ids"][batch["attention_mask"].bool()], batch) for batch in self._micro_batches
        ]
        return self._run_passes_that_fit(step, model, micro_batches, label_count)

    def _run_passes(
        self, step: TrainingStep, model: nn.Module, micro_batches: Any, passes: list[slice], label_count: Any
    ) -> Tensor:
        losses = []
        for part in passes:
            # An epoch's last micro-batch may be smaller, so that each of its pairs weighs more.
            for _, of_one_size in itertools.groupby(micro_batches[part], _Pairs.size):
                joined = list(of_one_size)
                with replaced(self, "_joined", len(joined)):
                    losses.append(step(model, _join(joined), label_count))
        return torch.stack(losses).sum()


def _join(micro_batches: Sequence[_Pairs]) -> dict[str, Tensor]:
    batches = [pairs.inputs for pairs in micro_batches]
    if any(TOKEN_TYPES in batch for batch in batches):  # One without a picture marks no token as a picture's.
        batches = [{TOKEN_TYPES: torch.zeros_like(batch["input_ids"])} | batch for batch in batches]

    def stacked(name: str) -> Tensor:
        chosen, rejected = zip(*(batch[name].chunk(2) for batch in batches if name in batch), strict=True)
        if name in PICTURE_INPUTS:
            return torch.cat([*chosen, *rejected])
        return pad_sequence([row for rows in (*chosen, *rejected) for row in rows], batch_first=True)

    return {name: stacked(name) for name in {name for batch in batches for name in batch}}
