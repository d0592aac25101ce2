"""Direct preference optimization: make chosen answers likelier than rejected ones, relative to the starting model."""

from dataclasses import dataclass, field
from typing import Any, Literal

import trl
from trl.trainer.dpo_trainer import DataCollatorForPreference

from hf_moe.compat.trl import InRun
from hf_moe.data.formats.preferences import Preferences
from hf_moe.train.tasks import on_trl
from hf_moe.train.tasks.joined_pairs import JoinedPairs
from hf_moe.train.tasks.task import LOSS_COLUMNS, Column, Setup, Task

Loss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot",
    "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo",
]  # fmt: skip


@dataclass
class DPOArguments(trl.DPOConfig):
    """TRL's config, with the choices that it would check only in the first step."""

    max_length: int | None = None  # the rows have been cut by then, if the recipe's key of this name asks for it
    loss_type: list[Loss] | Loss = field(default_factory=lambda: ["sigmoid"])
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"


class DPOTrainer(InRun, trl.DPOTrainer):
    """TRL's trainer, on a run's rows."""


def _trainer_options(setup: Setup) -> dict[str, Any]:
    options = on_trl.trainer_options(setup)
    if setup.data.vision is None:
        return options
    # The mask hides the padding, so any token of text will do.
    return options | {"data_collator": setup.data.with_pictures(DataCollatorForPreference(pad_token_id=0))}


TASK = Task(
    arguments=DPOArguments,
    trainer=DPOTrainer,
    trainer_options=_trainer_options,
    columns={
        **LOSS_COLUMNS,
        "rewards/accuracies": Column("accuracy", ".3f"),
        "eval_rewards/accuracies": Column("held-out", ".3f"),
        "rewards/margins": Column("margin", ".3f"),
    },
    results={"eval_rewards/accuracies": "accuracy", "eval_loss": "loss"},
    row_format=lambda arguments: Preferences(),
    defaults=on_trl.defaults,
    refused_keys=on_trl.REFUSED_KEYS,
    has_reference=lambda arguments: True,
    reads_pictures=True,
    joined_passes=JoinedPairs,
)
