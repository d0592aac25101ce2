"""What a model was trained for, as its log tells, and so what the figures in that log mean.

The log is all that goes with a model to its export and to the Hub, and TRL's trainers write the same keys in a script.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from hf_moe.reports.figures import LogHistory


class Objective(NamedTuple):
    """A kind of training whose loss is no cross-entropy, and so gives no perplexity.

    Attributes:
        tag: Its tag on the Hub.
        method: The words that follow "fine-tuned" on a card.
        signs: The keys that together mark its log, with or without "eval_" before them.
        figures: The names of its held-out figures, by their keys in the log. The first is the one to judge it by.
    """

    tag: str
    method: str
    signs: Set[str]
    figures: Mapping[str, str]


OBJECTIVES = (
    Objective(
        tag="dpo",
        method="by DPO",
        signs={"rewards/accuracies", "mean_token_accuracy"},
        figures={"eval_rewards/accuracies": "preference accuracy", "eval_loss": "DPO loss"},
    ),
    Objective(  # GRPO's log cannot be told from RLOO's.
        tag="reinforcement-learning",
        method="by reinforcement learning",
        signs={"reward", "reward_std"},
        figures={"eval_reward": "reward"},
    ),
    Objective(tag="kto", method="by KTO", signs={"kl", "logps/chosen"}, figures={"eval_loss": "KTO loss"}),
    Objective(
        tag="distillation",
        method="by distillation",
        signs={"divergence"},
        figures={"eval_divergence": "divergence from the teacher"},
    ),
    Objective(
        tag="reward-model",
        method="as a reward model",
        signs={"mean_reward", "margin"},
        figures={"eval_accuracy": "preference accuracy", "eval_loss": "loss"},
    ),
)


def find_objective(history: LogHistory) -> Objective | None:
    """Return the objective that wrote this log, or None if it was the model's own loss."""
    logged = {key.removeprefix("eval_") for entry in history for key in entry}
    return next((objective for objective in OBJECTIVES if objective.signs <= logged), None)
