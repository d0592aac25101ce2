"""The model and the tokenizer of a recipe."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerBase

from hf_moe.checkpoints import loading
from hf_moe.config import MoEConfig
from hf_moe.data.decoding import open_text
from hf_moe.recipes.recipe import Recipe
from hf_moe.recipes.settings import ModelSettings
from hf_moe.surgery.convert import convert_to_moe
from hf_moe.upcycling.families import family_of

# The fields of MoEConfig that steer training alone, and so may change for a model that is an MoE already.
_ADJUSTABLE = ("load_balancing_coef", "z_loss_coef", "freeze_dense")


def load_model(recipe: Recipe, config: PreTrainedConfig, sharding: dict[str, Any]) -> Any:
    """The model that `recipe` trains. `config` is that of its checkpoint, and `sharding` has its layout."""
    settings, moe = recipe.model, _conversion(recipe, config)
    options = {
        "revision": settings.model_revision,
        "dtype": getattr(torch, settings.dtype),
        "attn_implementation": settings.attn_implementation,
    }
    if hasattr(config, "moe"):
        return loading.load_weights(settings.model_name_or_path, config, moe=moe.to_dict(), **options, **sharding)
    return convert_to_moe(loading.load_weights(settings.model_name_or_path, config, **options), moe, **sharding)


def plan_model(recipe: Recipe, config: PreTrainedConfig) -> Any:
    """The same model on the meta device. This reads no weight, and refuses what `load_model` would."""
    moe, config = _conversion(recipe, config), copy.deepcopy(config)
    if hasattr(config, "moe"):
        config.moe = moe.to_dict()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=recipe.model.dtype)
    return model if hasattr(config, "moe") else convert_to_moe(model, moe)


def load_tokenizer(settings: ModelSettings, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    """The tokenizer of the model with this `config`, with the chat template that `settings` choose."""
    tokenizer = loading.load_tokenizer(settings.model_name_or_path, settings.model_revision)
    if tokenizer is None:
        raise FileNotFoundError(f"{settings.model_name_or_path} has no tokenizer. Save one beside the model.")
    loading.check_tokenizer(tokenizer, config.get_text_config())
    if settings.chat_template_path is not None:
        tokenizer.chat_template = _read_chat_template(settings.chat_template_path)
    return tokenizer


def _conversion(recipe: Recipe, config: PreTrainedConfig) -> MoEConfig:
    """The settings to convert the model by or, if it is an MoE already, to load it with."""
    family_of(config)  # refuses an unknown one
    if loading.auto_class(config) is not AutoModelForCausalLM:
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


def _read_chat_template(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".j2"):
        with open_text(path) as file:
            return file.read()
    if template := getattr(loading.load_tokenizer(name), "chat_template", None):
        return template
    raise ValueError(f"{name} has no chat template. Set chat_template_path to a chat model or a Jinja file.")
