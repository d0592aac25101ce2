"""Supervised fine-tuning: predict the next token of a text, a completion or the assistant's turns in a chat."""

from functools import partial
from typing import Any

from transformers import Trainer, TrainingArguments

from hf_moe.train.tasks.task import LOSS_COLUMNS, Task


class NextTokenTrainer(Trainer):
    """Transformers' Trainer, for a model that is known to predict the next token."""

    label_smoother: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Trainer shifts smoothed labels only for class names that it knows, which leaves out a model under
        # torch_compile and one that also reads images. Those would learn to repeat their input.
        if self.label_smoother is not None:
            self.label_smoother = partial(self.label_smoother, shift_labels=True)


TASK = Task(
    arguments=TrainingArguments,
    trainer=NextTokenTrainer,
    trainer_options=lambda setup: {"data_collator": setup.data.ready(setup.model)},
    columns=LOSS_COLUMNS,
    learns_next_token=True,
    reads_pictures=True,
)
