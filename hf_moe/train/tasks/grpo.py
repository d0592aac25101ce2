"""Group relative policy optimization: the model answers each prompt several times, and learns from the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
import trl
from transformers import PreTrainedConfig

from hf_moe.compat.trl import GRPOInRun
from hf_moe.data.formats.prompts import Prompts, decode
from hf_moe.data.prepare import Data
from hf_moe.prepare.replay import RoutingReplayMixin
from hf_moe.prepare.replay.grpo import DIFFERING_CHOICES
from hf_moe.prepare.rollouts import JoinedLoss, joining_obstacle
from hf_moe.storage.loading import read_config
from hf_moe.train.model.planning import ModelPlan
from hf_moe.train.passes import JoinedPasses
from hf_moe.train.passes.trainer import TrainingStep
from hf_moe.train.tasks import on_trl
from hf_moe.train.tasks.reward_functions import check_rewards, find_reward
from hf_moe.train.tasks.task import Column, FrozenModel, Rollouts, Setup, Task

_OTHER_GENERATORS = [
    field.name for field in fields(trl.GRPOConfig) if "vllm" in field.name or "transformers_" in field.name
]


@dataclass
class GRPOArguments(trl.GRPOConfig):
    """TRL's config, with the rewards of its command line and the choices that it would check only in the first step.

    Attributes:
        reward_funcs: The names of the reward functions, as `find_reward` takes them.
        reward_model_name_or_path: A model that scores completions. Among `reward_weights` it comes first.
        routing_replay: Whether each token trains the experts that it took in its rollout.
    """

    reward_funcs: list[str] | str | None = None
    reward_model_name_or_path: str | None = None
    routing_replay: bool = True
    max_completion_length: int = 512
    num_generations: int = 8
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] | bool = "group"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"

    def __post_init__(self) -> None:
        if not (rewards := self.rewards()):
            raise ValueError("--task grpo needs a reward. Set reward_funcs, or reward_model_name_or_path.")
        if self.reward_weights is not None and len(self.reward_weights) != len(rewards):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} weights for {len(rewards)} rewards. Give each one."
            )
        super().__post_init__()

    def rewards(self) -> list[Any]:
        """Return the rewards, as TRL's trainer takes them."""
        names = self.reward_funcs.split() if isinstance(self.reward_funcs, str) else self.reward_funcs or []
        return [*filter(None, [self.reward_model_name_or_path]), *map(find_reward, names)]


class GRPOTrainer(GRPOInRun, RoutingReplayMixin, trl.GRPOTrainer):
    """TRL's trainer, on a run's rows."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.data_collator = decode

    def evaluate(self, *arguments: Any, **options: Any) -> dict[str, float]:
        """Sample from the same random state each time, and leave that of training as it is."""
        with torch.random.fork_rng(devices=[self.args.device] if self.args.device.type == "cuda" else []):
            torch.manual_seed(self.args.seed + self.args.process_index)
            return super().evaluate(*arguments, **options)


class JoinedRollouts(JoinedPasses):
    """`JoinedPasses` for micro-batches that exist only once TRL's step has generated them. `JoinedLoss` joins them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self._pass_size.most_tokens is not None:
            self.compute_loss = JoinedLoss(self, is_own_limit=True)  # type: ignore[method-assign]

    @staticmethod
    def obstacle(plan: ModelPlan, arguments: Any) -> str | None:
        """Return why a run must take each micro-batch alone, as a clause for the console, or None."""
        return joining_obstacle(arguments)

    def _step_at_the_last_micro_batch(self, step: TrainingStep, *arguments: Any, **options: Any) -> torch.Tensor:
        return step(*arguments, **options)


def _reward_model(arguments: GRPOArguments) -> FrozenModel | None:
    name = arguments.reward_model_name_or_path
    return None if name is None else FrozenModel("reward model", read_config(name))


def _defaults(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Evaluate in whole groups, as many at once as an update takes, and judge checkpoints by their reward."""
    group = max(chosen.get("num_generations_eval") or chosen.get("num_generations", GRPOArguments.num_generations), 1)
    completions = chosen.get("per_device_train_batch_size", 8) * chosen.get("gradient_accumulation_steps", 1)
    defaults = on_trl.defaults(chosen) | {"per_device_eval_batch_size": group * math.ceil(completions / group)}
    return defaults | ({"metric_for_best_model": "reward"} if chosen.get("load_best_model_at_end") else {})


def _check(arguments: GRPOArguments, data: Data, config: PreTrainedConfig) -> None:
    if len(data.train) < (needed := arguments.generation_batch_size // arguments.num_generations):
        raise ValueError(
            f"An update takes {needed} prompts, and the data has {len(data.train)} to train on. Add some, or lower "
            "per_device_train_batch_size or gradient_accumulation_steps."
        )
    group = arguments.num_generations_eval or arguments.num_generations
    if arguments.per_device_eval_batch_size * arguments.world_size % group:
        raise ValueError(f"per_device_eval_batch_size would cut a prompt's {group} completions apart. Remove it.")
    check_rewards(arguments.rewards(), data.train)


def _trainer_options(setup: Setup) -> dict[str, Any]:
    own = {"reward_funcs": setup.arguments.rewards(), "routing_replay": setup.arguments.routing_replay}
    return on_trl.trainer_options(setup) | own


TASK = Task(
    arguments=GRPOArguments,
    trainer=GRPOTrainer,
    trainer_options=_trainer_options,
    columns={
        "reward": Column("reward", ".3f"),
        "eval_reward": Column("held-out", ".3f"),
        "completions/mean_length": Column("length", ".1f"),
        "entropy": Column("entropy", ".3f"),
        DIFFERING_CHOICES: Column("rerouted", ".2%"),
    },
    results={"eval_reward": "reward"},
    row_format=lambda arguments: Prompts(arguments.max_completion_length, arguments.chat_template_kwargs or {}),
    defaults=_defaults,
    refused_keys=(
        *on_trl.REFUSED_KEYS,
        *_OTHER_GENERATORS,
        *("max_length", "dataset_streaming", "remove_unused_columns", "train_sampling_strategy"),
        "log_completions_hub_repo",
    ),
    check=_check,
    joined_passes=JoinedRollouts,
    has_reference=lambda arguments: arguments.beta != 0,
    frozen_model=_reward_model,
    rollouts=lambda arguments: Rollouts(arguments.num_generations, arguments.max_completion_length),
)
