"""Kahneman-Tversky optimization: learn from single answers that are labelled as desirable or not."""

from dataclasses import dataclass
from typing import Any, Literal

import trl

from hf_moe.compat.trl import KTOInRun
from hf_moe.data.formats.judgements import Judgements
from hf_moe.train.tasks import on_trl
from hf_moe.train.tasks.task import LOSS_COLUMNS, Column, Setup, Task


@dataclass
class KTOArguments(trl.KTOConfig):
    """TRL's config, with the checks that it would make only once the model has loaded."""

    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"

    def __post_init__(self) -> None:
        if self.loss_type == "kto" and self.per_device_train_batch_size < 2:
            raise ValueError(
                "KTO compares each answer with another in its batch. Set per_device_train_batch_size to 2 or more, "
                "or loss_type to apo_zero_unpaired."
            )
        super().__post_init__()


class KTOTrainer(KTOInRun, trl.KTOTrainer):
    """TRL's trainer, on a run's rows."""


def _trainer_options(setup: Setup) -> dict[str, Any]:
    setup.arguments.max_length = setup.max_length  # a prompt with its neighbour's answer may be longer than any row
    return on_trl.trainer_options(setup)


TASK = Task(
    arguments=KTOArguments,
    trainer=KTOTrainer,
    trainer_options=_trainer_options,
    columns={**LOSS_COLUMNS, "rewards/margins": Column("margin", ".3f"), "kl": Column("KL", ".3f")},
    row_format=lambda arguments: Judgements(),
    defaults=on_trl.defaults,
    refused_keys=(*on_trl.REFUSED_KEYS, "dataset_streaming"),
    has_reference=lambda arguments: True,
)
