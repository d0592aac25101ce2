"""Load a run's model and its tokenizer."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from hf_moe.compat.reference_adapter import add_reference_adapter
from hf_moe.data.decoding import open_text
from hf_moe.prepare.model import prepare_moe
from hf_moe.prepare.offload.loading import Offloading
from hf_moe.prepare.placement import Placement
from hf_moe.prepare.sharding import OwnExperts
from hf_moe.storage import loading
from hf_moe.storage.adapters import apply_adapter
from hf_moe.storage.bases import Base
from hf_moe.storage.opening import load_base, load_checkpoint
from hf_moe.surgery.convert import convert_to_moe
from hf_moe.train.model.chaining import StartingAdapter
from hf_moe.train.model.parts import freeze_non_text_encoders
from hf_moe.train.model.planning import ModelPlan, choose_trained_weights
from hf_moe.train.model.quantization import quantize_linear_layers
from hf_moe.train.model.scoring import SCORER, with_scoring_adapter


def load_model(
    plan: ModelPlan,
    device: torch.device,
    sharding: dict[str, Any],
    compile: bool,
    keep_gib: float | None = None,
    copies_adapter: bool = False,
) -> Any:
    """Return the model of `plan`, ready to train.

    Args:
        plan: How to get the model.
        device: This rank's device.
        sharding: The arguments of `shard_experts`, or none for a model that is not sharded.
        compile: Whether to compile its blocks.
        keep_gib: Offload the experts, but for so many GiB of them. None offloads none. A model without an adapter is
            then frozen, and serves as a reference.
        copies_adapter: Whether to add a frozen copy of the adapter, as a reference, before the model is sharded.
    """
    options: dict[str, Any] = {"revision": plan.revision, "attn_implementation": plan.attention, "dtype": plan.dtype}
    if hasattr(plan.config, "moe"):
        options["moe"] = dict(plan.config.moe)
    if plan.auto_class is SCORER:
        options["num_labels"] = 1
    name, folder = plan.name, Path(plan.name).expanduser()
    if plan.lora is not None and folder.is_dir():  # the adapter records this name, which must hold from any folder
        name = os.path.abspath(folder)
    placement: Placement | None = None
    if keep_gib is not None:
        placement = Offloading(keep_gib, device)
    elif sharding and plan.conversion is None:
        placement = OwnExperts(**sharding)

    if plan.conversion is not None:
        model = _converted(name, plan, options, sharding)
    else:
        if device.type != "cpu" and not sharding and (plan.expert_format is not None or keep_gib is not None):
            options["device_map"] = {"": device}  # quantizing is quick there, and the host never holds the model
        model = _load_moe(name, plan, device, placement, options)
    if copies_adapter:
        add_reference_adapter(model)
    if keep_gib is not None and plan.lora is None:
        model.requires_grad_(False)
    model = prepare_moe(model, plan.load_balancing_coef, plan.z_loss_coef, compile)
    return placement.finish(model) if placement else model


def _converted(name: str, plan: ModelPlan, options: dict[str, Any], sharding: dict[str, Any]) -> Any:
    """Load the dense model `name`, and return the MoE that `plan` makes of it."""
    model = loading.load_weights(name, plan.config, plan.auto_class, **options)
    if plan.revision:
        model.config.base_model_revision = plan.revision
    freeze_non_text_encoders(model, but_vision=plan.trains_vision)
    return convert_to_moe(model, plan.conversion, **sharding)


def _load_moe(
    name: str, plan: ModelPlan, device: torch.device, placement: Placement | None, options: dict[str, Any]
) -> Any:
    """Load the MoE `name`, and return it with any adapter, and with only what `plan` trains left trainable."""
    if (adapter := plan.starting_adapter) is not None:
        model = _load_base(dataclasses.replace(adapter.base, name_or_path=name, config=plan.config), placement, options)
    else:
        model = load_checkpoint(name, plan.config, plan.auto_class, plan.expert_format, placement, **options)
    if plan.in_4_bits:
        quantize_linear_layers(model, device)
    return choose_trained_weights(model, plan) if adapter is None else _with_adapter(model, adapter)


def _load_base(base: Base, placement: Placement | None, options: dict[str, Any]) -> Any:
    """Load an adapter's `base` as it was trained. That has its revision, and passes on a config that it has changed."""
    known = ("revision", "moe", "num_labels") if base.config_overrides or base.auto_class is SCORER else ("revision",)
    return load_base(base, placement, **{key: value for key, value in options.items() if key not in known})


def _with_adapter(model: Any, adapter: StartingAdapter) -> Any:
    """Return the base `model` with `adapter`, ready to train."""
    if adapter.base.auto_class is SCORER:
        return with_scoring_adapter(model, adapter)
    # The earlier run may have taught the model a new token to end its turn.
    if file := loading.find_file(adapter.name, GENERATION_CONFIG_NAME, adapter.revision):
        model.generation_config = GenerationConfig.from_pretrained(os.path.dirname(file))
    return apply_adapter(model, adapter.base.name_or_path, adapter.name, adapter.revision, is_trainable=True)


def load_tokenizer(plan: ModelPlan, chat_template_path: str | None) -> PreTrainedTokenizerBase:
    """Return the tokenizer of the model of `plan`, with the chat template of a Jinja file or another model if named."""
    adapter = plan.starting_adapter
    tokenizer = None if adapter is None else loading.load_tokenizer(adapter.name, adapter.revision)
    if tokenizer is None:
        tokenizer = loading.load_tokenizer(plan.name, plan.revision)
    if tokenizer is None:
        raise FileNotFoundError(f"{plan.name} has no tokenizer. Save one beside the model.")
    loading.check_tokenizer(tokenizer, plan.config.get_text_config())
    if chat_template_path is not None:
        tokenizer.chat_template = _read_chat_template(chat_template_path)
    return tokenizer


def _read_chat_template(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".j2"):
        with open_text(path) as file:
            return file.read()
    if template := getattr(loading.load_tokenizer(name), "chat_template", None):
        return template
    raise ValueError(f"{name} has no chat template. Set chat_template_path to a chat model or a Jinja file.")
