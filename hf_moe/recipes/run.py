"""Run a recipe on the stock Trainer: load, convert, evaluate, train, evaluate, save, upload."""

import dataclasses
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    get_scheduler,
    set_seed,
)
from transformers.integrations import get_available_reporting_integrations

from hf_moe.checkpoints.loading import auto_class, check_tokenizer, load_tokenizer, load_weights, read_config
from hf_moe.checkpoints.trained import pin_dense
from hf_moe.config import MoEConfig
from hf_moe.data.decoding import open_text
from hf_moe.data.prepare import open_sources, prepare
from hf_moe.folders import model_folder
from hf_moe.hub import check_access, check_dense_is_shared, push_folder
from hf_moe.recipes.distributed import prepare_to_resume, sharding_options
from hf_moe.recipes.recipe import Recipe
from hf_moe.recipes.resuming import checkpoint_to_resume, claim_folder
from hf_moe.recipes.settings import ModelSettings
from hf_moe.reports.card_facts import write_card
from hf_moe.surgery.convert import convert_to_moe
from hf_moe.training.callback import LoadBalancingCallback
from hf_moe.training.router_rate import RouterLearningRate
from hf_moe.upcycling.families import family_of

logger = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 1024
# The fields of MoEConfig that steer training alone, and so may change for a model that is an MoE already.
_ADJUSTABLE = ("load_balancing_coef", "z_loss_coef", "freeze_dense")


def run_recipe(recipe: Recipe) -> Trainer:
    """Do the whole run, on every rank. Whatever can be refused is refused before the weights load."""
    checkpoint = checkpoint_to_resume(recipe)
    args = _training_arguments(recipe)
    say = print if args.process_index == 0 else lambda _: None
    folder, run = Path(args.output_dir), recipe.run
    sharding = sharding_options(**dataclasses.asdict(recipe.parallel), resume=checkpoint)
    repo_id = run.hub_model_id or folder.resolve().name
    if run.push_to_hub:
        check_access(repo_id, run.hub_token)

    train_source, held_out_source = open_sources(recipe.data)
    config = read_config(recipe.model.model_name_or_path, recipe.model.model_revision)
    moe = _conversion(recipe, config)
    if run.save_trained_only:
        dense, _ = pin_dense(config.base_model_name_or_path if hasattr(config, "moe") else config.name_or_path, folder)
        if run.push_to_hub:
            check_dense_is_shared(dense)
    tokenizer = _load_tokenizer(recipe.model)
    check_tokenizer(tokenizer, config)
    max_length = _max_length(recipe.data.max_length, config)
    data = prepare(train_source, held_out_source, tokenizer, recipe.data, max_length, args.seed)
    if args.dataloader_drop_last and len(data.held_out) < args.eval_batch_size * args.world_size:
        raise ValueError(
            f"dataloader_drop_last would drop all {len(data.held_out)} held-out rows, which fill no batch. "
            "Lower per_device_eval_batch_size, or remove it."
        )

    set_seed(args.seed)
    callbacks = [LoadBalancingCallback()]
    if run.router_learning_rate is not None:
        callbacks.append(RouterLearningRate(run.router_learning_rate))
    model = _load_model(recipe.model, config, moe, sharding)
    trainer = Trainer(
        model,
        args,
        data_collator=data.ready(model),
        train_dataset=data.train,
        eval_dataset=data.held_out,
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    trainer.accelerator.wait_for_everyone()  # every rank has judged the folder as it was
    if args.should_save:
        claim_folder(recipe)
    if checkpoint is not None:
        say(f"Resuming from {checkpoint}.")
        prepare_to_resume(trainer, checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint)
    after = trainer.evaluate()["eval_loss"]
    if not math.isfinite(after):
        raise ValueError(f"training diverged (held-out loss {after}), so no model is saved. Lower learning_rate.")

    _save(trainer, recipe, replace=run.overwrite or bool(run.resume_from_checkpoint))
    before = [f"{log['eval_loss']:.3f} before, " for log in trainer.state.log_history if _is_baseline(log)]
    say(f"Held-out loss: {''.join(before[:1])}{after:.3f} after. The model is in {folder}.")
    if run.push_to_hub and args.process_index == 0:
        options = {"private": run.hub_private_repo, "token": run.hub_token, "revision": run.hub_revision}
        say(f"Uploaded to {push_folder(folder, repo_id, **options).repo_url}.")
    return trainer


def _training_arguments(recipe: Recipe) -> TrainingArguments:
    chosen = dict(recipe.trainer)
    on_cpu = chosen.get("use_cpu", not torch.accelerator.is_available())
    precision_is_open = not chosen.get("fp16") and os.environ.get("ACCELERATE_MIXED_PRECISION") != "fp16"
    defaults = {
        "use_cpu": on_cpu,  # without it, ranks on the CPU do not join
        "bf16": precision_is_open and not on_cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False),
        "eval_on_start": True,
        "logging_steps": 10,
        "per_device_eval_batch_size": chosen.get("per_device_train_batch_size", 8),
        "prediction_loss_only": True,
        "save_total_limit": 2,
    }
    if recipe.data.dataset_streaming:
        # Rank 0 would otherwise read for all and join their batches, which differ in length.
        defaults["accelerator_config"] = {"dispatch_batches": False}
    try:
        args = TrainingArguments(recipe.run.output_dir, **defaults | chosen)
        if args.lr_scheduler_kwargs:  # which Trainer would look at only once the model has loaded
            get_scheduler(args.lr_scheduler_type, torch.optim.SGD([torch.zeros(1)]), 1, 2, args.lr_scheduler_kwargs)
    except TypeError as error:
        raise ValueError(f"a mapping among Trainer's settings has a key or value it does not take: {error}") from None
    for name in set(args.report_to) - {*get_available_reporting_integrations()}:
        raise ValueError(f"report_to names {name!r}, which is unknown or not installed. Install it, or remove it.")
    return args


def _conversion(recipe: Recipe, config: PreTrainedConfig) -> MoEConfig:
    """The settings to convert the model by or, if it is an MoE already, to load it with."""
    family_of(config)  # refuses an unknown one
    if auto_class(config) is not AutoModelForCausalLM:
        raise ValueError(
            f"{recipe.model.model_name_or_path} is a {config.architectures[0]}, and recipes train language models. "
            "For another head, use convert_to_moe and Trainer."
        )
    if not hasattr(config, "moe"):
        return recipe.moe_config
    saved = config.moe | {key: value for key, value in recipe.moe.items() if key in _ADJUSTABLE}
    if changes := [f"{key}={saved[key]}, not {value}" for key, value in recipe.moe.items() if saved[key] != value]:
        raise ValueError(
            f"{recipe.model.model_name_or_path} is an MoE already, with {'; '.join(changes)}. "
            "Remove those settings, or start from the dense model."
        )
    return MoEConfig.from_dict(saved)


def _load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(settings.model_name_or_path, settings.model_revision)
    if tokenizer is None:
        raise FileNotFoundError(f"{settings.model_name_or_path} has no tokenizer. Save one beside the model.")
    if settings.chat_template_path is not None:
        tokenizer.chat_template = _read_chat_template(settings.chat_template_path)
    return tokenizer


def _read_chat_template(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".j2"):
        with open_text(path) as file:
            return file.read()
    if template := getattr(load_tokenizer(name), "chat_template", None):
        return template
    raise ValueError(f"{name} has no chat template. Set chat_template_path to a chat model or a Jinja file.")


def _max_length(chosen: int | None, config: PreTrainedConfig) -> int:
    limit = config.max_position_embeddings
    if chosen is not None and chosen > limit:
        raise ValueError(f"max_length={chosen} is more than the model's {limit} positions. Lower it.")
    return chosen or min(DEFAULT_MAX_LENGTH, limit)


def _load_model(
    settings: ModelSettings, config: PreTrainedConfig, moe: MoEConfig, sharding: dict[str, Any]
) -> torch.nn.Module:
    options = {
        "revision": settings.model_revision,
        "dtype": getattr(torch, settings.dtype),
        "attn_implementation": settings.attn_implementation,
    }
    if hasattr(config, "moe"):
        return load_weights(settings.model_name_or_path, config, moe=moe.to_dict(), **options, **sharding)
    return convert_to_moe(load_weights(settings.model_name_or_path, config, **options), moe, **sharding)


def _save(trainer: Trainer, recipe: Recipe, replace: bool) -> None:
    weights = trainer.accelerator.get_state_dict(trainer.model)  # a collective, where the weights are sharded
    if trainer.args.should_save:
        trainer.model.config.use_cache = True  # Trainer turns it off, and generation wants it
        with model_folder(trainer.args.output_dir, overwrite=replace) as partial:
            trainer.model.save_pretrained(partial, state_dict=weights, trained_only=recipe.run.save_trained_only)
            trainer.processing_class.save_pretrained(partial)
            trainer.state.save_to_json(partial / "trainer_state.json")
        dataset = os.path.expanduser(recipe.data.dataset_name)
        write_card(trainer.model, trainer.args.output_dir, dataset=dataset, note=recipe.run.card_note)
    trainer.accelerator.wait_for_everyone()


def _is_baseline(log: dict[str, float]) -> bool:
    return "eval_loss" in log and log["step"] == 0
