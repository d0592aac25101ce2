"""The recipe keys that are fields of TrainingArguments, or of a task's subclass of it."""

import dataclasses
from typing import Any, Literal

from transformers import TrainingArguments

from hf_moe.config import check_integer, check_number

# Transformers is renaming these. A recipe may use either name, and the Trainer gets the one that it knows.
_NEW_NAMES = {f"gradient_checkpointing{end}": f"activation_checkpointing{end}" for end in ("", "_kwargs")}
_FIELDS = {field.name for field in dataclasses.fields(TrainingArguments)}
_INSTALLED = {name: new if new in _FIELDS else old for old, new in _NEW_NAMES.items() for name in (old, new)}
_ALWAYS = {"do_train": True, "do_eval": True, "do_predict": False}


def trainer_types(arguments: type[TrainingArguments]) -> dict[str, Any]:
    """Return the type of each field of the config class `arguments`, under every name that a recipe may use."""
    types = {field.name: _type_of(field) for field in dataclasses.fields(arguments) if field.init}
    types["fsdp"] = bool | str | None  # declared as text, yet switched on by True
    return types | {name: types[installed] for name, installed in _INSTALLED.items()}


def installed_names(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` under the names that the installed Transformers knows."""
    for old, new in _NEW_NAMES.items():
        if old in values and values[old] != values.get(new, values[old]):
            raise ValueError(f"{old} and {new} are one setting, and they differ. Keep one.")
    return {_INSTALLED.get(key, key): value for key, value in values.items()}


def stored_names(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` under the names that a run's files use, which are the same on every Transformers."""
    old_names = {new: old for old, new in _NEW_NAMES.items()}
    return {old_names.get(key, key): value for key, value in values.items()}


def check_trainer_keys(values: dict[str, Any]) -> None:
    """Refuse what the Trainer would skip, or would trip over only after the model has loaded."""
    for key in values.keys() & {"hub_strategy", "hub_always_push"}:
        raise ValueError(f"{key} would have no effect, since a run uploads once, when it has finished. Remove it.")
    for key, value in _ALWAYS.items():
        if values.get(key, value) != value:
            raise ValueError(f"{key}={not value} cannot apply: a run trains, then evaluates. Remove it.")
    if (metric := values.get("metric_for_best_model")) not in (None, "loss", "eval_loss"):
        raise ValueError(f"metric_for_best_model is {metric!r}, but a run measures only the loss. Set it to loss.")
    for key in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        check_integer(key, values.get(key, 1), 1)
    check_integer("seed", values.get("seed", 0), 0, 2**32 - 1)
    check_number("learning_rate", values.get("learning_rate", 0))
    check_number("beta", values.get("beta", 0))  # A negative one would teach the opposite of the data.
    check_number("temperature", values.get("temperature", 1), positive=True)
    check_number("num_train_epochs", values.get("num_train_epochs", 1), positive=True)
    if values.get("max_steps") == 0:
        raise ValueError("max_steps must be at least 1, or -1 to count epochs. To convert alone, use `hf-moe convert`.")


def _type_of(field: dataclasses.Field) -> Any:
    """TrainingArguments leaves some choices for its own argument parser to check, and would pass over a wrong one."""
    if "choices" not in field.metadata:
        return field.type
    choices: Any = Literal[tuple(field.metadata["choices"])]
    return choices | None if field.default is None else choices
