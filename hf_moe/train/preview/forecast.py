"""Forecast a run for `hf-moe doctor`, before any weight is downloaded: its experts' path, and how it fits a GPU."""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, TrainingArguments

from hf_moe.data.settings import longest_example, row_length
from hf_moe.prepare.memory import GIB
from hf_moe.train.arguments import training_arguments
from hf_moe.train.console import aligned
from hf_moe.train.fitting import Fit, Machine, Sample
from hf_moe.train.fitting.memory import Memory
from hf_moe.train.model.chaining import find_starting_adapter, with_peft_implied
from hf_moe.train.model.planning import ModelPlan, plan_further_training, plan_model, read_config
from hf_moe.train.model.scoring import SCORER, for_scoring, scoring_config
from hf_moe.train.plan import Execution, plan_execution, read_data
from hf_moe.train.preview.summary import describe_data, describe_execution, describe_model, gpu_path
from hf_moe.train.recipes.recipe import Recipe
from hf_moe.train.recipes.settings import AdapterSettings
from hf_moe.train.tasks import find_task

NO_DATA = "<no data>"
"""The `dataset_name` of a recipe that names none."""
_ASSUMED_GIB, _ASSUMED_ROWS = 80, 10_000


def forecast(recipe: Recipe, compare: bool, gpu_gib: float | None = None) -> str:
    """Return the text that `hf-moe doctor` shows for `recipe`.

    Args:
        recipe: The run.
        compare: Whether to show each way to train its model.
        gpu_gib: The free memory to plan for, in place of that of this machine's GPU.
    """
    recipe = with_peft_implied(recipe)
    task, name, revision = find_task(recipe.run.task), recipe.model.model_name_or_path, recipe.model.model_revision
    if adapter := find_starting_adapter(recipe, revision):
        plan, compare = plan_further_training(recipe, for_scoring(adapter) if task.scores else adapter), False
    else:
        config = read_config(name, revision)
        if compare and hasattr(config, "quantization_config"):
            recipe = dataclasses.replace(recipe, adapter=AdapterSettings(use_peft=True))
        plan = _plan_model(recipe, config)

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    machine, arguments = _machine(device, gpu_gib), _arguments_on_a_gpu(recipe)
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else plan.outline.dtype
    lines = describe_model(plan, device, dtype)
    if device.type == "cpu":
        lines["On a GPU"] = gpu_path(plan.outline, dtype)
    sample, lines["Data"] = _sample(recipe, plan, arguments)

    def execution_of(way: ModelPlan) -> Execution:
        return plan_execution(recipe, way, arguments, machine, sample)

    text = aligned(lines | describe_execution(execution := execution_of(plan)))
    if compare and plan.lora is None:
        fits = {_name(recipe, way): execution_of(way).fit for way in _with_adapters(recipe, plan.config)}
        text += f"\n\n{_table({_name(recipe, plan): execution.fit} | fits)}"
    if device.type == "cpu" and gpu_gib is None:
        text += f"\n\nThis machine has no GPU, so the plan is for one with {_ASSUMED_GIB} GiB. --gpu_memory sets that."
    return text


def _plan_model(recipe: Recipe, config: PreTrainedConfig) -> ModelPlan:
    if find_task(recipe.run.task).scores:
        return plan_model(recipe, scoring_config(recipe.model.model_name_or_path, config), auto_class=SCORER)
    return plan_model(recipe, config)


def _machine(device: torch.device, gpu_gib: float | None) -> Machine:
    """Return this machine. One that has no GPU is not the one that will train, so its host sets no limit either."""
    machine = Machine.of(device)
    if device.type == "cpu":
        machine = machine._replace(gpu_bytes=_ASSUMED_GIB * GIB, host_bytes=sys.maxsize)
    return machine if gpu_gib is None else machine._replace(gpu_bytes=int(gpu_gib * GIB))


def _arguments_on_a_gpu(recipe: Recipe) -> TrainingArguments:
    """Return the Trainer's arguments as a run on a GPU would have them, though this machine may have none."""
    chosen: dict[str, Any] = {"bf16": not recipe.trainer.get("fp16")} | recipe.trainer
    chosen |= {"use_cpu": True, "tf32": None, "deepspeed": None, "report_to": []}
    if recipe.run.task == "grpo" and not chosen.keys() & {"reward_funcs", "reward_model_name_or_path"}:
        chosen["reward_funcs"] = "think_format_reward"  # It needs one, and a function takes no memory.
    arguments = training_arguments(dataclasses.replace(recipe, trainer=chosen))
    arguments.deepspeed = recipe.trainer.get("deepspeed")
    return arguments


def _sample(recipe: Recipe, plan: ModelPlan, arguments: TrainingArguments) -> tuple[Sample, str]:
    """Return a sample of the run's data, and a line about it."""
    task, name = find_task(recipe.run.task), recipe.data.dataset_name
    if name != NO_DATA and Path(name).expanduser().exists():
        data = read_data(recipe, task, plan, arguments)
        return Sample.of(data), describe_data(name, data)
    format, length = task.row_format(arguments), row_length(recipe.data, longest_example(recipe.data, plan.config))
    row = (length,) * len(format.sequences({key: [0] for key in format.features}))
    assumed = f"{_ASSUMED_ROWS:,} rows of {' + '.join(f'{tokens:,}' for tokens in row)} tokens"
    return Sample([row], row, _ASSUMED_ROWS), f"not read, and taken as {assumed}"


def _with_adapters(recipe: Recipe, config: PreTrainedConfig) -> Iterator[ModelPlan]:
    """Yield a plan for LoRA in each format that the model can take."""
    for format in (None, "fp8", "nf4", "mxfp4"):
        adapter = AdapterSettings(use_peft=True, expert_quantization=format)
        try:
            yield _plan_model(dataclasses.replace(recipe, adapter=adapter), config)
        except ValueError:  # a dense model, or a width that the format cannot hold
            continue


def _name(recipe: Recipe, way: ModelPlan) -> str:
    name = "LoRA" if way.lora else "Experts alone" if recipe.moe.get("freeze_dense") else "Whole model"
    return f"{name}, {way.expert_format}" if way.expert_format else name


def _table(fits: dict[str, Fit]) -> str:
    job, headings = next(iter(fits.values())).job, (*Memory._fields, "peak", "on the host")
    checkpointing = f"{'with' if job.is_checkpointed else 'without'} gradient_checkpointing"
    lines = [f"With per_device_train_batch_size={job.batch_size}, and {checkpointing}:"]
    lines += [f"{'GiB on each GPU':18}" + "".join(f"{heading:>13}" for heading in headings)]
    for name, fit in fits.items():
        sizes = (*(memory := fit.memory), memory.peak, fit.layout.streamed_bytes)
        cells = "".join(f"{size / GIB:13.1f}" for size in sizes)
        lines.append(f"{name:18}{cells}{'   does not fit' if fit.refusal else ''}")
    return "\n".join(lines)
