"""`convert_to_moe`: the checks, then the patch."""

import copy
import warnings

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_moe.config import MoEConfig
from hf_moe.modeling.classes import MOE_CLASSES
from hf_moe.modeling.configuration import SENTINEL
from hf_moe.modeling.mixins import MoEModel, become, build_layers, wants_sharding
from hf_moe.parallel import Schedule
from hf_moe.sharding import distribute, plan_sharding
from hf_moe.upcycling.families import family_of

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def convert_to_moe(
    model: PreTrainedModel,
    config: MoEConfig | None = None,
    *,
    expert_parallel_size: int | None = None,
    schedule: Schedule | None = None,
) -> PreTrainedModel:
    """Replace the MLPs of `model` by mixtures of experts, in place, and return it.

    With the default `config` the result computes what `model` did, until it is trained. After an error `model` is
    as it was. With `expert_parallel_size`, each rank builds only its own experts; see `shard_experts`.
    """
    config = MoEConfig() if config is None else config
    if not isinstance(config, MoEConfig):
        raise TypeError(f"config must be an MoEConfig, not {config!r}. For a dict, use MoEConfig(**fields).")
    _check_model(model)
    _check_mlps(model, config)
    sharding = None
    if wants_sharding(expert_parallel_size, schedule):
        sharding = plan_sharding(expert_parallel_size, config.num_experts, schedule)
    # All are built before the first is swapped in, so that running out of memory harms nothing.
    layers = build_layers(model, config, sharding.experts if sharding else None)
    _warn_if_inexact(config)

    moe_class = MOE_CLASSES[type(model)]
    model_config = copy.deepcopy(model.config)  # other models may share the dense one
    model_config.__class__ = moe_class.config_class
    vars(model_config).pop("model_type", None)  # loading leaves the dense type on the instance
    vars(model_config).pop("auto_map", None)
    model_config.moe = config.to_dict()
    model_config.architectures = [moe_class.__name__]
    model_config.base_model_name_or_path = model.name_or_path
    model_config._experts_implementation = SENTINEL
    for module in model.modules():
        if isinstance(getattr(module, "config", None), PreTrainedConfig):
            module.config = model_config
    become(model, moe_class)
    model.adopt(layers)
    if sharding:
        distribute(model, sharding)
    return model


def _check_model(model: object) -> None:
    name = type(model).__name__
    if isinstance(model, MoEModel):
        raise ValueError(
            f"This {name} is already converted, with num_experts={model.moe_config.num_experts}. "
            "Use it as it is, or load the dense model again and convert that."
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"A {name} is not a Transformers model. Pass what AutoModelForCausalLM.from_pretrained returns, and wrap "
            "it (for PEFT, compilation or DDP) after converting it. For other PyTorch models there is MoELayer."
        )
    family = family_of(model.config)
    if type(model) not in MOE_CLASSES:
        known = [cls.__name__ for cls in MOE_CLASSES if cls.config_class.model_type == family.model_type]
        raise ValueError(f"A {name} cannot be converted. Load the model as one of: {', '.join(known)}.")


def _check_mlps(model: PreTrainedModel, config: MoEConfig) -> None:
    family = family_of(model.config)
    for index, block in enumerate(family.blocks(model)):
        if config.layers is not None and index not in config.layers:
            continue
        projections = family.projections(block.mlp)
        for name, linear in projections.items():
            if fault := _fault(linear):
                raise ValueError(f"mlp.{name} of layer {index} {fault}.")
        for name, _ in block.mlp.named_parameters():
            if name.partition(".")[0] not in projections:
                raise ValueError(
                    f"mlp.{name} of layer {index} is a weight that experts have no place for. "
                    "Use a model whose activation has no weights."
                )


def _fault(linear: nn.Module | None) -> str | None:
    """Why this is no plain linear layer, if it is not."""
    if linear is None or type(linear) not in (nn.Linear, Conv1D):
        return (
            f"is a {type(linear).__name__}, not a plain linear layer. If it is quantised, load the model without "
            "quantisation; if it has an adapter, call merge_and_unload() first"
        )
    weight = linear.weight
    if type(weight) is not nn.Parameter or weight.dtype not in DTYPES:
        return (
            f"has a quantised or sharded weight ({type(weight).__name__} of {weight.dtype}). "
            "Load the model whole, in float32, bfloat16 or float16"
        )
    if weight.is_meta and hasattr(linear, "_hf_hook"):
        return "is offloaded. Load the model without offloading, or convert it on disk with `hf-moe convert`"
    return None


def _warn_if_inexact(config: MoEConfig) -> None:
    for name, exact in ("init", "copy"), ("normalize_top_k", True):
        if getattr(config, name) != exact:
            warnings.warn(
                f"{name}={getattr(config, name)!r} changes the model's function, so training starts from a higher "
                f"loss. {name}={exact!r} keeps it.",
                stacklevel=3,
            )
