"""Find GRPO's rewards by the names that TRL's command line has for them, and check them before the model loads."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from trl import rewards

from hf_moe.data.formats.prompts import decode
from hf_moe.storage.adapters import is_adapter
from hf_moe.storage.loading import read_config

RewardFunction = Callable[..., Any]
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NEED_MATH_VERIFY = (rewards.accuracy_reward, rewards.reasoning_accuracy_reward)
_OF_TRL = {
    "accuracy_reward": rewards.accuracy_reward,
    "reasoning_accuracy_reward": rewards.reasoning_accuracy_reward,
    "think_format_reward": rewards.think_format_reward,
    "get_soft_overlong_punishment": rewards.get_soft_overlong_punishment(
        max_completion_len=1280, soft_punish_cache=256
    ),
}


def find_reward(name: str) -> RewardFunction:
    """Return one of TRL's reward functions, or import `module.function`. The module may be in the working directory."""
    if name in _OF_TRL:
        return _OF_TRL[name]
    module_name, _, function_name = name.rpartition(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), function_name)):
        raise ValueError(
            f"reward_funcs names {name!r}. Write my_rewards.score for the function score in my_rewards.py, or take one "
            f"of {', '.join(_OF_TRL)}."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f"reward_funcs names {name}, but {module_name} cannot be imported ({error}). Put it in the working "
            "directory, and install what it imports."
        ) from error
    if not callable(function := getattr(module, function_name, None)):
        raise ValueError(
            f"reward_funcs names {name}, but {module_name} has no function {function_name}. Mend the name."
        )
    is_plain = inspect.isfunction(function) and not inspect.iscoroutinefunction(function)
    return _guarded(function) if is_plain else function


def check_rewards(found: Iterable[RewardFunction | str], rows: Iterable[dict[str, Any]]) -> None:
    """Raise unless each of the functions and models that were `found` can score the completions of these `rows`."""
    for reward in found:
        if isinstance(reward, str):
            _check_model(reward)
        else:
            _check_function(reward, rows)


def _check_model(name: str) -> None:
    """TRL would give any other model a random head, and train on its scores."""
    if is_adapter(name):
        raise ValueError(f"The reward model {name} is an adapter. Merge it with `hf-moe export`, and name the result.")
    config = read_config(name)
    architecture = (config.architectures or ["model"])[0]
    if not architecture.endswith("ForSequenceClassification") or config.num_labels != 1:
        raise ValueError(
            f"reward_model_name_or_path needs a sequence classifier with one label, which {name} ({architecture}) is "
            "not. Train one with --task reward."
        )


def _check_function(function: RewardFunction, rows: Iterable[dict[str, Any]]) -> None:
    name, parameters = getattr(function, "__name__", function), inspect.signature(function).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise ValueError(f"The reward {name} is given more arguments than it takes. End its parameters with **kwargs.")
    for column in _needed_columns(function):
        if not any(column in decode([row])[0] for row in rows):
            raise ValueError(f"The reward {name} needs a column {column!r}, which no row has. Add it, or rename one.")
    if function in _NEED_MATH_VERIFY and find_spec("math_verify") is None:
        raise ImportError(f"The reward {name} needs the package math_verify. Run `pip install math_verify`.")


def _needed_columns(function: RewardFunction) -> list[str]:
    """Return the parameters of `function` that have no default, and that only the data can fill."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.default is parameter.empty
        and name not in _ALWAYS_GIVEN
    ]


def _guarded(function: RewardFunction) -> RewardFunction:
    """Return `function`, but given None for a column that no row of a batch has, and with its result checked."""
    columns = _needed_columns(function)

    @functools.wraps(function)
    def guarded(**given: Any) -> list[float | None]:
        result = function(**{column: [None] * len(given["completions"]) for column in columns} | given)
        try:
            return [None if reward is None else float(reward) for reward in result]
        except (TypeError, ValueError):
            raise ValueError(
                f"The reward {function.__name__} returned {result!r:.80}. Return a number or None for each completion."
            ) from None

    return guarded
