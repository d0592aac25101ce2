"""Decide on a run's model from its config alone, and refuse what cannot be trained. No weight is read."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from hf_moe.config import MoEConfig
from hf_moe.prepare.model import prepare_moe
from hf_moe.prepare.quantization.modules import quantizable_weights
from hf_moe.prepare.sites import find_moe, require_moe
from hf_moe.storage import loading
from hf_moe.surgery.convert import convert_to_moe
from hf_moe.train.model.adapter import add_adapter, lora_config
from hf_moe.train.model.chaining import StartingAdapter, on_base_of
from hf_moe.train.model.parts import freeze_non_text_encoders
from hf_moe.train.model.quantization import expert_format
from hf_moe.train.recipes.recipe import Recipe

STOCK_BALANCE_WEIGHT = 0.001  # keeps trained routers from collapsing, and is too small to compete with the task
# The fields of MoEConfig that steer training alone, and so may change for a model that is an MoE already.
_ADJUSTABLE = ("load_balancing_coef", "z_loss_coef", "freeze_dense")


@dataclass(frozen=True)
class ModelPlan:
    """How a run gets its model.

    Attributes:
        name: The folder or the Hub id to load.
        revision: Its branch, tag or commit on the Hub.
        config: Its config. That of a converted model has the run's settings under `moe`.
        auto_class: The Auto class that loads it.
        dtype: The dtype of its weights, as `from_pretrained` takes it.
        attention: Its `attn_implementation`.
        trains_vision: Whether its vision tower and projector train too.
        conversion: The MoE that it becomes, if it is dense.
        expert_format: The format of its experts, if they are quantized.
        in_4_bits: Whether its other linear layers are quantized too.
        freeze_dense: Whether only the MoE layers of a stock model train.
        lora: The adapter that trains in its place.
        starting_adapter: Where that adapter's weights come from, unless it is new.
        load_balancing_coef: The weight of the balance loss. None keeps that of a converted model.
        z_loss_coef: The weight of the z-loss, likewise.
        outline: The model as it will train, on the meta device. It has every shape and no value.
    """

    name: str
    revision: str | None
    config: PreTrainedConfig
    auto_class: Any
    dtype: str | torch.dtype
    attention: str | None
    trains_vision: bool = False
    conversion: MoEConfig | None = None
    expert_format: str | None = None
    in_4_bits: bool = False
    freeze_dense: bool = False
    lora: LoraConfig | None = None
    starting_adapter: StartingAdapter | None = None
    load_balancing_coef: float | None = None
    z_loss_coef: float | None = None
    outline: Any = None


def read_config(name: str, revision: str | None) -> PreTrainedConfig:
    """Return the config of the model `name`, which must be a language model."""
    config = loading.read_config(name, revision)
    if loading.auto_class(config) not in (AutoModelForCausalLM, AutoModelForImageTextToText):
        raise ValueError(
            f"{name} is a {config.architectures[0]}, and recipes train language models. "
            "For another head, use convert_to_moe or prepare_moe, and Trainer."
        )
    return config


def plan_model(
    recipe: Recipe,
    config: PreTrainedConfig,
    lora_targets: dict[str, Any] | None = None,
    auto_class: Any = None,
    stored_lora: LoraConfig | None = None,
) -> ModelPlan:
    """Decide how `recipe` trains the model with this `config`.

    A resumed run may give its `lora_targets` and `auto_class`, and one that goes on from an adapter its `stored_lora`.
    """
    auto_class = auto_class or loading.auto_class(config)
    settings, adapter, name = recipe.model, recipe.adapter, recipe.model.model_name_or_path
    config = copy.deepcopy(config)
    if hasattr(config, "moe"):
        config.moe = _adjusted(name, config.moe, recipe.moe)
    revision, attention = settings.model_revision, settings.attn_implementation
    plan = ModelPlan(name, revision, config, auto_class, recipe.dtype, attention, settings.train_vision_tower)
    # Quantized weights cannot tell "auto" their dtype, and neither can weights that are not read.
    usual = "bfloat16" if hasattr(config, "quantization_config") else "float32"
    dtype = (config.dtype or usual) if recipe.dtype == "auto" else recipe.dtype

    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
    if not (sites := find_moe(model)):
        _check_convertible(name, model, adapter.use_peft)
        freeze_non_text_encoders(model, but_vision=plan.trains_vision)
        return dataclasses.replace(plan, conversion=recipe.moe_config, outline=convert_to_moe(model, recipe.moe_config))

    is_stock = not hasattr(config, "moe")
    if is_stock:
        _adjusted(name, {"num_experts": sites[0].num_experts, "top_k": sites[0].top_k}, recipe.moe)
    if format := expert_format(name, config, adapter):
        quantizable_weights(model, format)  # refuses a width that the format cannot hold
        plan = dataclasses.replace(plan, dtype=dtype, expert_format=format, in_4_bits=adapter.load_in_4bit)
    lora = stored_lora
    if lora is None and adapter.use_peft:
        lora = lora_config(model, adapter, lora_targets, with_vision=plan.trains_vision)
    plan = dataclasses.replace(plan, freeze_dense=is_stock and bool(recipe.moe.get("freeze_dense")), lora=lora)
    with torch.device("meta"):
        model = choose_trained_weights(model, plan)

    trained = [any(weight.requires_grad for weight in site.router.parameters()) for site in find_moe(model)]
    if recipe.run.router_learning_rate is not None and not all(trained):
        raise ValueError("router_learning_rate has no effect, since the adapter leaves the routers frozen. Remove it.")
    # Through frozen routers the balance loss could only bend the hidden states, against the task.
    usual_weight = (STOCK_BALANCE_WEIGHT if is_stock else None) if any(trained) else 0.0
    balance, z_loss = recipe.moe.get("load_balancing_coef", usual_weight), recipe.moe.get("z_loss_coef")
    outline = prepare_moe(model, balance, z_loss)
    return dataclasses.replace(plan, load_balancing_coef=balance, z_loss_coef=z_loss, outline=outline)


def plan_further_training(recipe: Recipe, adapter: StartingAdapter) -> ModelPlan:
    """Decide how `recipe` trains `adapter` further. It may name the weights to adapt only if they are the same."""
    base, recipe = adapter.base, on_base_of(adapter, recipe)
    plan = plan_model(recipe, base.config, auto_class=base.auto_class, stored_lora=adapter.config)
    if stated := sorted(recipe.stated & {"lora_target_modules", "lora_target_parameters", "lora_modules_to_save"}):
        asked = plan_model(recipe, base.config, auto_class=base.auto_class)
        weights = (get_peft_model_state_dict(each.outline, save_embedding_layers=False) for each in (plan, asked))
        if differing := sorted(next(weights).keys() ^ next(weights).keys()):
            raise ValueError(
                f"The adapter {adapter.name} covers other weights than {' and '.join(stated)} would, such as "
                f"{differing[0]}. Remove the key, or merge the adapter with `hf-moe export` and train a new one."
            )
    return dataclasses.replace(plan, starting_adapter=adapter)


def choose_trained_weights(model: Any, plan: ModelPlan) -> Any:
    """Freeze what `plan` does not train in a `model` that is an MoE already, and return it with any adapter."""
    if plan.freeze_dense:
        model.requires_grad_(False)
        for site in find_moe(model):
            site.module.requires_grad_(True)
    freeze_non_text_encoders(model, but_vision=plan.trains_vision)
    return model if plan.lora is None else add_adapter(model, plan.lora, plan.revision)


def _adjusted(name: str, own: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Return an MoE's `own` settings with those that were `asked` for, and refuse any that cannot change."""
    own = own | {key: value for key, value in asked.items() if key in _ADJUSTABLE}
    changes = [
        f"{key}={own[key]}, not {value}" if key in own else f"no setting {key}"
        for key, value in asked.items()
        if key not in own or own[key] != value
    ]
    if changes:
        raise ValueError(
            f"{name} is an MoE already, with {'; '.join(changes)}. Remove those settings, or start from a dense model."
        )
    return own


def _check_convertible(name: str, model: Any, use_peft: bool) -> None:
    if any("Expert" in type(module).__name__ or "Moe" in type(module).__name__ for module in model.modules()):
        require_moe(model, "hf-moe train")  # says why this MoE is not served
    if hasattr(model.config, "quantization_config"):
        raise ValueError(f"{name} is quantized, and cannot be converted. Start from the model that it was made from.")
    if use_peft:
        raise ValueError(
            f"use_peft needs an MoE that its adapter can be loaded onto, and {name} is dense. Make one with "
            "`hf-moe convert`, or train low-rank experts on the frozen model with `hf-moe train low-rank`."
        )
