"""What a run does differently when its data has pictures."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_moe.data.prepare import Data
from hf_moe.prepare.sites import base_model_of
from hf_moe.prepare.unpadding import picture_obstacle
from hf_moe.storage.processors import copy_processor, load_processor
from hf_moe.train.model.parts import vision_weights
from hf_moe.train.model.planning import ModelPlan
from hf_moe.train.recipes.recipe import Recipe
from hf_moe.train.tasks import Task


def processor_of_run(
    recipe: Recipe, task: Task, model: ModelPlan, tokenizer: PreTrainedTokenizerBase
) -> ProcessorMixin:
    """Return the processor for a run's pictures. A ValueError completes "The row has a picture, but ..."."""
    if not task.reads_pictures:
        raise ValueError(f"--task {recipe.run.task} reads only text. Remove the picture, or use --task sft or dpo.")
    processor = load_processor(model.outline.config, tokenizer, model.name, model.revision)
    if recipe.model.chat_template_path is not None:  # which the processor's own must not replace
        processor.chat_template = tokenizer.chat_template
    return processor


def check_vision_tower(recipe: Recipe, model: ModelPlan, data: Data) -> None:
    """Raise if the recipe asks for the vision tower to train, and it would not."""
    if not recipe.model.train_vision_tower:
        return
    if data.vision is None:
        raise ValueError("train_vision_tower has no effect, since the data has no pictures. Remove it.")
    if any(weight.requires_grad for weight in vision_weights(base_model_of(model.outline))):
        return
    if model.starting_adapter is not None:
        raise ValueError(
            f"train_vision_tower has no effect, since the adapter {model.starting_adapter.name} leaves the tower out. "
            "Remove it, or merge the adapter with `hf-moe export` and train a new one."
        )
    raise ValueError(
        "train_vision_tower has no effect, since lora_target_modules or freeze_dense leaves the tower out. Remove one."
    )


def obstacle_to_joining_pictures(recipe: Recipe, model: ModelPlan) -> str | None:
    """Return why micro-batches with pictures cannot share a pass, as a clause for the console, or None."""
    if recipe.parallel.expert_parallel_size > 1:
        return "each rank must run the sharded vision tower in every pass"
    return picture_obstacle(model.outline)


def save_processor(model: ModelPlan, data: Data, folder: Path) -> None:
    """Put the processor's files beside an adapter in `folder` that has learned from pictures."""
    if data.vision is not None and model.lora is not None:  # A complete model gets all its base's files.
        copy_processor(model.name, model.revision, folder)
