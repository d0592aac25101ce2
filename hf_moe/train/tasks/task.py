"""`Task` holds all that differs from one kind of training to another. The rest of a run is the same for each."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, Trainer, TrainingArguments

from hf_moe.data.formats.base import RowFormat
from hf_moe.data.prepare import Data


class Column(NamedTuple):
    """How the console shows one logged figure. `format` is a format specification, such as ".4f"."""

    heading: str
    format: str


class Setup(NamedTuple):
    """What a task's Trainer is built from.

    Attributes:
        model: The model to train.
        data: Its rows.
        arguments: The task's config.
        max_length: The most tokens in an example.
        load_copy: Loads the model once more, as it is before training.
        has_trained_adapter: Whether the model's adapter comes from an earlier run. A new one changes nothing yet.
        frozen_keep_gib: The `keep_gib` with which to offload the experts of the task's `frozen_model`, or None to
            leave them all on the device.
    """

    model: Any
    data: Data
    arguments: Any
    max_length: int
    load_copy: Callable[[], Any]
    has_trained_adapter: bool
    frozen_keep_gib: float | None = None


class Rollouts(NamedTuple):
    """How many completions a task has the model write for each row, and the most tokens in one."""

    per_row: int
    tokens: int


class FrozenModel(NamedTuple):
    """Another model that a task runs and never trains, as far as a run must know it to plan its memory.

    Attributes:
        role: What it is to the task, such as "teacher".
        config: Its config.
        expert_format: The format of its experts, if they are quantized as they load.
        can_be_offloaded: Whether the task loads it with `Setup.frozen_keep_gib`.
    """

    role: str
    config: PreTrainedConfig
    expert_format: str | None = None
    can_be_offloaded: bool = False


@dataclass(frozen=True)
class Task:
    """One kind of training.

    Attributes:
        arguments: Its config class, whose fields are keys of a recipe.
        trainer: Its Trainer. A run adds its own mixins, and builds it with Trainer's keyword arguments.
        trainer_options: Readies the model for the data, and returns the Trainer's further arguments.
        columns: The logged figures of its own that the console shows, by their keys in the log.
        results: The held-out figures that a run reports at its end, with their names, by their keys in the log.
        row_format: Returns the format of its rows, given its config.
        defaults: Returns its own defaults for its config, given the fields that the recipe sets.
        refused_keys: The keys, of ours or of its config, that could have no effect on it.
        check: Raises if its config does not suit the data or the model's config. It runs before any weight is loaded.
        rollouts: For a task whose batches the model writes as it goes: says how, given its config. Its Trainer counts
            tokens in `state.num_input_tokens_seen`, and has a method `latest_completion`.
        learns_next_token: Whether its loss is the model's own, a sum over labelled tokens. Only then does the loss
            show whether the model is sound.
        can_be_sharded: Whether it takes `expert_parallel_size`. It must read the model's weights only by calling it.
        reads_pictures: Whether its collator and its loss take a chat's pictures.
        scores: Whether the model gets a new head that gives one score for a text, in place of its language head.
        has_reference: Says, given its config, whether it also runs the model as it was before training.
        frozen_model: Returns, given its config, any other model that it loads.
        joined_passes: For any other loss, a subclass of `JoinedPasses` that can join its micro-batches. Its static
            method `obstacle` takes the model's plan and the config, and says why it cannot in some run.
    """

    arguments: type[TrainingArguments]
    trainer: type[Trainer]
    trainer_options: Callable[[Setup], dict[str, Any]]
    columns: Mapping[str, Column]
    results: Mapping[str, str] = field(default_factory=lambda: {"eval_loss": "loss"})
    row_format: Callable[[Any], RowFormat] = lambda arguments: RowFormat()
    defaults: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda chosen: {}
    refused_keys: Collection[str] = ()
    check: Callable[[Any, Data, PreTrainedConfig], None] = lambda arguments, data, config: None
    rollouts: Callable[[Any], Rollouts] | None = None
    learns_next_token: bool = False
    can_be_sharded: bool = True
    reads_pictures: bool = False
    scores: bool = False
    has_reference: Callable[[Any], bool] = lambda arguments: False
    frozen_model: Callable[[Any], FrozenModel | None] = lambda arguments: None
    joined_passes: Any = None


LOSS_COLUMNS = {"loss": Column("loss", ".4f"), "eval_loss": Column("held-out", ".4f")}
