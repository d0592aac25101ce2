"""`Job` is a run as far as its memory and its time depend on it: its models, its updates and its machine."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from accelerate import PartialState

from hf_moe.data.formats.base import RowFormat
from hf_moe.prepare.compiling.blocks import MOST_GRAPHED_TOKENS, MOST_GRAPHED_WEIGHTS, MOST_RECOMPUTED_WORK
from hf_moe.prepare.quantization.modules import expert_weights
from hf_moe.prepare.unpadding import picture_obstacle, unpadding_obstacle
from hf_moe.storage import loading
from hf_moe.train.fitting.lengths import Lengths, Sample
from hf_moe.train.fitting.machine import Machine
from hf_moe.train.fitting.sizes import ModelSizes
from hf_moe.train.model.planning import ModelPlan
from hf_moe.train.recipes.recipe import Recipe
from hf_moe.train.tasks import find_task
from hf_moe.train.tasks.task import FrozenModel, Task

TRAINED, REFERENCE, FROZEN = "trained", "reference", "frozen"
"""The kinds of a job's models: the one that trains, its frozen copy, and its task's `frozen_model`."""
_NO_EXPERTS = "they are low-rank, or of another kind than stacked MLPs"


class Model(NamedTuple):
    """One of a job's models. `role` names it to the user, and `obstacle` says why its experts cannot be offloaded."""

    kind: str
    role: str
    sizes: ModelSizes
    obstacle: str | None


class Generation(NamedTuple):
    """The rollouts of one update: so many `rows` at once, for so many `prompts`, with at most `new_tokens` each."""

    rows: int
    prompts: int
    new_tokens: int


@dataclass(frozen=True)
class Job:
    """The work of one rank.

    Attributes:
        machine: What it runs on.
        models: The model that trains, and then any frozen ones.
        lengths: The tokens in its micro-batches.
        batch_size: The rows in one of those.
        itemsize: The bytes of a value in a matrix product.
        has_adapter: Whether an adapter is what trains.
        is_checkpointed: Whether the backward pass recomputes each block.
        is_compiled: Whether the blocks are compiled.
        has_eager_attention: Whether attention keeps its scores.
        head: What the loss makes of the logits.
        optimizer: Its name in TrainingArguments.
        runs_without_adapter: Whether each pass is run once more on the same model, as the reference.
        copies_adapter: Whether that takes a frozen copy of the adapter.
        generation: The rollouts of an update, if the model writes its own batches.
        expert_ranks: How many ranks share the weights between them.
        can_be_sharded: Whether its task allows more of those.
        is_data_parallel: Whether DDP keeps buckets for the gradients.
        sharded_by: The library that shards the model in a way of its own, so that its memory is not known here.
    """

    machine: Machine
    models: list[Model]
    lengths: Lengths
    batch_size: int
    itemsize: int
    has_adapter: bool
    is_checkpointed: bool
    is_compiled: bool
    has_eager_attention: bool
    head: Literal["cross_entropy", "divergence", "log_probabilities"] | None
    optimizer: str
    runs_without_adapter: bool
    copies_adapter: bool
    generation: Generation | None
    expert_ranks: int
    can_be_sharded: bool
    is_data_parallel: bool
    sharded_by: str | None

    @property
    def trained(self) -> ModelSizes:
        return self.models[0].sizes

    @property
    def most_graphed_tokens(self) -> int:
        """The longest pass that CUDA graphs could serve, or 0 if they can serve none."""
        if not self.is_compiled or self.machine.gpu_bytes is None:
            return 0
        if self.expert_ranks > 1 or self.trained.trained_in_experts > MOST_GRAPHED_WEIGHTS:
            return 0
        if self.is_checkpointed:
            return MOST_GRAPHED_TOKENS
        return min(MOST_GRAPHED_TOKENS, MOST_RECOMPUTED_WORK // self.trained.hidden**2)


def describe_job(
    recipe: Recipe, plan: ModelPlan, arguments: Any, sample: Sample, machine: Machine, is_compiled: bool
) -> Job:
    """Return the job of `recipe`, whose Trainer has these `arguments`."""
    task, is_mixed = find_task(recipe.run.task), arguments.bf16 or arguments.fp16
    sharded_by, expert_ranks = _sharded_by(arguments), recipe.parallel.expert_parallel_size
    obstacle = _obstacle_of_the_launch(arguments, sharded_by, expert_ranks)
    sizes = ModelSizes.of(plan.outline, plan.expert_format, plan.in_4_bits)
    models = [Model(TRAINED, "model", sizes, obstacle or _obstacle_of_the_model(plan.outline))]
    has_adapter, has_reference = plan.lora is not None, task.has_reference(arguments)
    if has_reference and not has_adapter:
        frozen = dataclasses.replace(sizes, trained_weights=0, trained_bytes=0, trained_in_experts=0)
        models.append(Model(REFERENCE, "reference", frozen, obstacle or (None if sizes.expert_layers else _NO_EXPERTS)))
    if (other := task.frozen_model(arguments)) is not None:
        models.append(_frozen(other, obstacle))

    batch_size, generation = arguments.per_device_train_batch_size, None
    if task.rollouts is not None:
        rows, rollouts = batch_size * arguments.steps_per_generation, task.rollouts(arguments)
        generation = Generation(rows, max(rows // rollouts.per_row, 1), rollouts.tokens)
        sample = sample.with_completions(generation.new_tokens)
    keeps_padding = unpadding_obstacle(plan.outline) or (sample.has_pictures and picture_obstacle(plan.outline))
    is_padded = task.scores or bool(keeps_padding)  # A classifier is given no labels, and so keeps its padding.
    return Job(
        machine=machine,
        models=models,
        lengths=Lengths.draw(sample, batch_size, arguments.gradient_accumulation_steps, is_padded),
        batch_size=batch_size,
        itemsize=2 if is_mixed else sizes.itemsize,
        has_adapter=has_adapter,
        is_checkpointed=any(getattr(arguments, f"{name}_checkpointing", False) for name in ("gradient", "activation")),
        is_compiled=is_compiled,
        has_eager_attention=plan.attention == "eager",
        head=_head_of(task, arguments),
        optimizer=arguments.optim.value,
        runs_without_adapter=has_reference and has_adapter,
        copies_adapter=has_reference and plan.starting_adapter is not None,
        generation=generation,
        expert_ranks=expert_ranks,
        can_be_sharded=task.can_be_sharded,
        is_data_parallel=arguments.world_size > 1 and expert_ranks == 1,
        sharded_by=sharded_by,
    )


def _frozen(other: FrozenModel, obstacle: str | None) -> Model:
    format = other.expert_format or loading.stored_format(other.config)
    dtype = other.config.dtype or (torch.bfloat16 if format else torch.float32)
    sizes = ModelSizes.of(loading.empty_model(other.config).to(dtype).requires_grad_(False), format)
    if not other.can_be_offloaded:
        obstacle = "its trainer loads it"
    return Model(FROZEN, other.role, sizes, obstacle or (None if sizes.expert_layers else _NO_EXPERTS))


def _head_of(task: Task, arguments: Any) -> Literal["cross_entropy", "divergence", "log_probabilities"] | None:
    if task.learns_next_token or task.scores:
        return None if task.scores else "cross_entropy"
    return "divergence" if task.row_format(arguments) == RowFormat() else "log_probabilities"


def _sharded_by(arguments: Any) -> str | None:
    launcher = PartialState().distributed_type.value.lower()
    return next((name for name in ("deepspeed", "fsdp") if getattr(arguments, name) or launcher == name), None)


def _obstacle_of_the_launch(arguments: Any, sharded_by: str | None, expert_ranks: int) -> str | None:
    if expert_ranks > 1 or sharded_by:
        return f"{'expert_parallel_size' if expert_ranks > 1 else sharded_by} shards them"
    if arguments.torch_compile:
        return "torch_compile takes the whole model"
    if arguments.n_gpu > 1:
        return "DataParallel copies them to each GPU (start the run with `accelerate launch`)"
    return None


def _obstacle_of_the_model(outline: Any) -> str | None:
    weights = [getattr(weight.module, weight.name) for weight in expert_weights(outline)]
    if any(weight.requires_grad for weight in weights):
        return "they train"
    return None if weights else _NO_EXPERTS
