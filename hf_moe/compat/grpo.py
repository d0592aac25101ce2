"""The private names by which TRL's GRPOTrainer scores a micro-batch. They hold in TRL 1.20 to 1.21."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_moe.compat.trainer import replaced

_MODULE = "trl.trainer.grpo_trainer"
_SCORE = "_get_per_token_logps_and_entropies"
_METHODS_OF_A_STEP = ("training_step", "compute_loss", "_compute_loss", _SCORE)

TEXT_KEYS = frozenset(
    {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages", "num_items_in_batch"}
    | {"old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps"}
)
"""The keys of a micro-batch for which TRL gives the model nothing but ids and their mask."""


class Scores(NamedTuple):
    """What TRL's loss takes from the model. The first two are (rows, completion length)."""

    log_probabilities: Tensor
    entropies: Tensor
    balance_loss: Tensor | None


def takes_trls_steps(trainer: Any) -> bool:
    """Return whether `trainer` is a GRPOTrainer in which no user's class has changed how a micro-batch is trained."""
    owners = [cls.__module__ for cls in type(trainer).__mro__ if any(name in vars(cls) for name in _METHODS_OF_A_STEP)]
    is_known = all(owner == _MODULE or owner.startswith(("transformers.", "hf_moe.")) for owner in owners)
    return _MODULE in owners and is_known


def score(trainer: Any, model: nn.Module, batch: Mapping[str, Tensor]) -> Scores:
    """Run `model` on the prompts and completions of `batch` as TRL's loss does, but without the balance loss."""
    ids, mask = (torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
    return Scores(*getattr(trainer, _SCORE)(model, ids, mask, batch["completion_ids"].shape[1], compute_entropy=True))


def scored_as(trainer: Any, scores: Scores) -> AbstractContextManager[None]:
    """Have TRL's loss take these `scores` inside a `with` block, and not run the model."""
    return replaced(trainer, _SCORE, lambda *_, **__: scores)


def logged_figures(trainer: Any) -> dict[str, list[float]]:
    """Return the lists to which TRL's loss appends its figures, until they are logged."""
    return trainer._metrics["train"]
