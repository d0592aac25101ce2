"""Resolve a recipe into the plan that a run follows. Every choice and refusal that needs no weights is made here."""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedConfig, TrainingArguments

from hf_moe.data.prepare import Data, open_sources, prepare
from hf_moe.data.settings import DataSettings, longest_example
from hf_moe.kernels.triton_support import triton_obstacle
from hf_moe.prepare.unpadding import picture_obstacle
from hf_moe.storage import loading
from hf_moe.storage.hub import check_access, check_base_is_shared, check_dense_is_shared
from hf_moe.surgery.converted.trained import pin_dense
from hf_moe.train.fitting import Fit, Machine, Sample, describe_job, fit
from hf_moe.train.inheritance import Inheritance, with_defaults_of
from hf_moe.train.model.chaining import find_starting_adapter
from hf_moe.train.model.loading import load_tokenizer
from hf_moe.train.model.planning import ModelPlan, plan_further_training, plan_model, read_config
from hf_moe.train.model.scoring import SCORER, for_scoring, scoring_config
from hf_moe.train.output.record import RECIPE_FILE, Record, identify_model
from hf_moe.train.output.resuming import Start, check_folder, plan_start
from hf_moe.train.output.shards import sharding_options
from hf_moe.train.passes import PassSize, plan_passes, saved_limit
from hf_moe.train.pictures import check_vision_tower, obstacle_to_joining_pictures, processor_of_run
from hf_moe.train.recipes.recipe import Recipe
from hf_moe.train.recipes.settings import RunSettings
from hf_moe.train.tasks import Task, find_task

# Uncompiled, the host takes 5 to 20 ms to launch one block's forward and backward pass, whatever the batch holds.
# So this many take a few minutes, which is when compiling starts to pay for its first half minute or so.
BLOCK_PASSES_WORTH_COMPILING = 20_000
DECODING_STEPS_IN_A_PASS = 3  # A pass launches about three times the kernels of a step, which has no backward part.
TOKENS_OF_A_LONG_PASS = 4096  # From here on the GPU takes longer than the host, in proportion to the tokens.


class Choice(NamedTuple):
    """Whether something is switched on, and why, in words for the console."""

    on: bool
    reason: str


class Execution(NamedTuple):
    """How a run does its work, which changes its time and its memory but not what it learns."""

    compile: Choice
    fit: Fit


@dataclass(frozen=True)
class Plan:
    """All that a run does, decided before any weight is loaded.

    Attributes:
        task: What it trains for.
        arguments: The config of the task's Trainer.
        model: How it gets its model.
        sharding: The arguments of `shard_experts`, or none if the model is not sharded.
        compile: Whether the model's blocks are compiled.
        fit: Where its experts are, and how its updates are cut into passes.
        data: The rows to train and evaluate on.
        data_settings: Where these came from.
        start: Whether it resumes, and what it may replace.
        run: The recipe's keys about its folder, its card and its upload.
        recipe_text: The recipe to leave in its folder, or None if the recipe was read from there.
    """

    task: Task
    arguments: TrainingArguments
    model: ModelPlan
    sharding: dict[str, Any]
    compile: Choice
    fit: Fit
    data: Data
    data_settings: DataSettings
    start: Start
    run: RunSettings
    recipe_text: str | None


def make_plan(recipe: Recipe, arguments: TrainingArguments, inherited: Inheritance) -> Plan:
    """Resolve `recipe`, whose Trainer gets these `arguments`. This reads the data, and writes only to its cache."""
    task, run, folder = find_task(recipe.run.task), recipe.run, Path(arguments.output_dir)
    name, revision = recipe.model.model_name_or_path, inherited.commit or recipe.model.model_revision
    if recipe.parallel.expert_parallel_size > 1 and not task.can_be_sharded:
        raise ValueError(
            f"--task {run.task} cannot shard the experts. Remove expert_parallel_size; each rank then holds all."
        )
    adapter = find_starting_adapter(recipe, revision)
    config = read_config(name, revision) if adapter is None else adapter.base.config
    auto_class = inherited.auto_class(config)
    if task.scores:
        adapter, config, auto_class = adapter and for_scoring(adapter), scoring_config(name, config), SCORER
    identity = identify_model(name, revision, hash_all=not (recipe.adapter.use_peft or run.dry_run))
    record = Record.of(recipe, defaults=inherited.defaults, **identity)
    is_own_file = recipe.path is not None and recipe.path.resolve() == (folder / RECIPE_FILE).resolve()
    recipe_text = None if is_own_file else recipe.to_yaml()

    pinned = dataclasses.replace(recipe.model, model_revision=record.commit or revision)
    recipe = with_defaults_of(inherited.defaults, dataclasses.replace(recipe, model=pinned), config)
    if adapter is None:
        model = plan_model(recipe, config, inherited.lora_targets, auto_class)
    else:
        model = plan_further_training(recipe, adapter._replace(revision=pinned.model_revision))
    if run.save_trained_only:
        _check_dense_base(model, run)
    check_folder(run, record, [model.name, *_inputs(recipe, config)])
    if run.push_to_hub:
        check_access(run.repo_id, run.hub_token)
        if model.lora is not None:
            check_base_is_shared(model.name)

    data = read_data(recipe, task, model, arguments)
    task.check(arguments, data, config)
    rows_per_step = _rows_per_step(arguments)
    start = plan_start(run, dataclasses.replace(record, data=data.fingerprint, rows_per_step=rows_per_step))
    if start.checkpoints and model.conversion is not None and model.conversion.granularity > 1:
        slice_scale = loading.read_config(start.checkpoints[-1]).moe["slice_scale"]  # the stored weights depend on it
        model = dataclasses.replace(model, conversion=dataclasses.replace(model.conversion, slice_scale=slice_scale))

    machine = Machine.of_poorest_rank(arguments.device)
    saved_tokens = saved_limit(start.checkpoints[0]) if start.checkpoints else None
    compile, fitted = plan_execution(recipe, model, arguments, machine, Sample.of(data), saved_tokens)
    if fitted.refusal and not run.dry_run:
        raise MemoryError(fitted.refusal)
    sharding = sharding_options(recipe.parallel, start.checkpoints)
    return Plan(task, arguments, model, sharding, compile, fitted, data, recipe.data, start, run, recipe_text)


def plan_execution(
    recipe: Recipe,
    model: ModelPlan,
    arguments: TrainingArguments,
    machine: Machine,
    sample: Sample,
    saved_tokens: int | None = None,
) -> Execution:
    """Decide whether the run of `recipe` compiles, and fit it to the `machine`.

    Args:
        recipe: The run's settings.
        model: Its model.
        arguments: The config of its Trainer.
        machine: The memory that is free for it.
        sample: A sample of its data.
        saved_tokens: The most tokens in a pass of the run that it resumes.
    """
    task, on_gpu, rows_per_step = find_task(recipe.run.task), machine.gpu_bytes is not None, _rows_per_step(arguments)
    passes = _plan_passes(recipe, task, model, arguments, sample, on_gpu)
    blocks = model.config.get_text_config().num_hidden_layers
    work = blocks * _work_of_an_update(arguments, sample, passes)
    if task.rollouts is not None:
        rollouts = task.rollouts(arguments)
        rows_per_step = max(rows_per_step // rollouts.per_row, 1)
        work += blocks * rollouts.tokens / DECODING_STEPS_IN_A_PASS
    updates = _count_updates(arguments, sample.row_count, rows_per_step)
    compile = choose_compile(recipe.model.compile, arguments, on_gpu, updates, work)
    if compile.on and recipe.model.compile == "auto" and sample.has_pictures and picture_obstacle(model.outline):
        compile = Choice(False, "since its pictures would cost several compilations (--compile turns it on)")
    job = describe_job(recipe, model, arguments, sample, machine, compile.on)
    return Execution(compile, fit(job, passes, recipe.model.offload_experts, saved_tokens))


def choose_compile(
    asked: bool | Literal["auto"], arguments: TrainingArguments, on_gpu: bool, updates: int, work: float
) -> Choice:
    """Decide whether to compile for a run of so many `updates`, each of which has `work` passes of one block."""
    if asked and arguments.device.type == "cuda" and (obstacle := triton_obstacle(arguments.device)):
        return Choice(False, f"since {obstacle}")
    if asked != "auto":
        return Choice(asked, "as the run's settings say")
    if not on_gpu:
        return Choice(False, "since the run is not on a GPU")
    if others := [key for key in ("torch_compile", "deepspeed", "fsdp") if getattr(arguments, key)]:
        return Choice(False, f"since {others[0]} wraps the model")
    if updates * work < BLOCK_PASSES_WORTH_COMPILING:
        return Choice(False, f"since {updates:,} updates are too few to repay it (--compile turns it on)")
    return Choice(True, f"since {updates:,} updates repay a slower start (--compile false turns it off)")


def _plan_passes(
    recipe: Recipe, task: Task, model: ModelPlan, arguments: TrainingArguments, sample: Sample, on_gpu: bool
) -> PassSize:
    asked = recipe.model.max_pass_tokens
    obstacle = None if task.learns_next_token else f"--task {recipe.run.task} joins none"
    if task.joined_passes is not None:
        obstacle = task.joined_passes.obstacle(model, arguments)
    if sample.has_pictures:
        obstacle = obstacle or obstacle_to_joining_pictures(recipe, model)
    if obstacle is None:
        return plan_passes(model, arguments, asked, on_gpu)
    if asked:
        raise ValueError(f"max_pass_tokens={asked} cannot apply, since {obstacle}. Remove it.")
    return PassSize(None, f"one micro-batch at a time, since {obstacle}")


def _work_of_an_update(arguments: TrainingArguments, sample: Sample, passes: PassSize) -> float:
    """Return how many passes an update takes on each rank, where a long pass counts as several."""
    micro_batches = arguments.gradient_accumulation_steps
    tokens = fmean(map(sum, sample.rows)) * arguments.train_batch_size * micro_batches
    fewest = min(micro_batches, math.ceil(tokens / passes.most_tokens)) if passes.most_tokens else micro_batches
    return max(fewest, tokens / TOKENS_OF_A_LONG_PASS)


def _rows_per_step(arguments: TrainingArguments) -> int:
    return arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size


def _count_updates(arguments: TrainingArguments, row_count: int | None, rows_per_step: int) -> int:
    if arguments.max_steps > 0 or row_count is None:
        return arguments.max_steps
    return math.ceil(arguments.num_train_epochs * math.ceil(row_count / rows_per_step))


def _inputs(recipe: Recipe, config: PreTrainedConfig) -> list[str | Path | None]:
    """Return all that the run reads, and so must not delete."""
    dense = getattr(config, "base_model_name_or_path", None) if hasattr(config, "trained_only") else None
    model, data = recipe.model, recipe.data
    named = model.model_name_or_path, model.chat_template_path, data.dataset_name, data.eval_dataset_name
    other_models = [value for key, value in recipe.trainer.items() if key.endswith("model_name_or_path")]
    return [*named, *other_models, dense, recipe.path]


def _check_dense_base(model: ModelPlan, run: RunSettings) -> None:
    """Raise unless everyone who gets the trained weights alone can find the dense model that they belong to."""
    config = model.config
    if not hasattr(model.outline, "moe_config"):
        raise ValueError(f"save_trained_only is for converted models, not {config.model_type}. Set use_peft instead.")
    name = config.base_model_name_or_path if hasattr(config, "moe") else config.name_or_path
    revision = getattr(config, "base_model_revision", None) if hasattr(config, "moe") else model.revision
    dense, _ = pin_dense(name, Path(run.output_dir).expanduser(), revision)
    if run.push_to_hub:
        check_dense_is_shared(dense)


def read_data(recipe: Recipe, task: Task, model: ModelPlan, arguments: TrainingArguments) -> Data:
    """Return the rows that `recipe` trains and evaluates on."""
    format, longest = task.row_format(arguments), longest_example(recipe.data, model.config)
    sources, tokenizer = open_sources(recipe.data, format), load_tokenizer(model, recipe.model.chat_template_path)
    processor = partial(processor_of_run, recipe, task, model, tokenizer)
    data = prepare(*sources, tokenizer, recipe.data, longest, arguments.seed, format, processor)
    check_vision_tower(recipe, model, data)
    if data.vision is not None:
        arguments.remove_unused_columns = False  # Trainer would keep the pictures from the collator.
    if arguments.dataloader_drop_last and len(data.held_out) < arguments.eval_batch_size * arguments.world_size:
        raise ValueError(
            f"dataloader_drop_last would drop all {len(data.held_out)} held-out rows, which fill no batch. "
            "Lower per_device_eval_batch_size, or remove it."
        )
    return data
