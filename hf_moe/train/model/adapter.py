"""Turn a recipe's LoRA keys into PEFT's config. PEFT passes over a name that matches nothing, so this refuses it."""

import copy
import re
import warnings
from collections.abc import Iterable
from typing import Any

from peft import LoraConfig, get_peft_model

from hf_moe.compat.lora_targets import refused_lora_targets
from hf_moe.prepare.quantization.modules import expert_weights
from hf_moe.train.model.parts import non_text_modules, replaceable_layers, vision_layers, vision_modules
from hf_moe.train.recipes.settings import AdapterSettings, Names

# What an expert's projections are called where each is a module, and so in most people's target modules.
_PROJECTIONS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}
TARGET_FIELDS = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")
"""The fields of LoraConfig that say which weights an adapter covers, and at what rank."""


def lora_config(
    model: Any, settings: AdapterSettings, targets: dict[str, Any] | None = None, with_vision: bool = False
) -> LoraConfig:
    """Return the config of the adapter that `settings` describe for `model`.

    Args:
        model: The model without an adapter. It may lie on the meta device.
        settings: The recipe's LoRA keys.
        targets: The `TARGET_FIELDS` of an adapter that is being resumed, which then replace those of `settings`.
        with_vision: Whether the linear layers of the vision tower and its projector are adapted too.
    """
    targets = targets or _targets(model, settings, with_vision)
    if settings.lora_dropout and targets["target_parameters"]:
        raise ValueError(
            f"lora_dropout={settings.lora_dropout} cannot apply to {targets['target_parameters'][0]}: PEFT has no "
            "dropout for stacked weights. Set it to 0, or leave out the experts with lora_target_parameters: []."
        )
    fully_trained = _names(settings.lora_modules_to_save)
    _check_found("lora_modules_to_save", fully_trained, [name for name, _ in model.named_modules()])
    return LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
        r=settings.lora_r,
        lora_alpha=int(alpha) if (alpha := settings.lora_alpha) % 1 == 0 else alpha,
        lora_dropout=settings.lora_dropout,
        use_rslora=settings.use_rslora,
        modules_to_save=fully_trained or None,
        **targets,
    )


def add_adapter(model: Any, config: LoraConfig, revision: str | None) -> Any:
    """Wrap `model`, which was loaded at `revision`, in a PeftModel."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")
        model = get_peft_model(model, copy.deepcopy(config), revision=revision)  # PEFT edits the config
    # PEFT sets this for GPT-2's layers, and would then refuse to load its own adapter on the experts.
    model.active_peft_config.fan_in_fan_out = False
    return model


def _targets(model: Any, settings: AdapterSettings, with_vision: bool) -> dict[str, Any]:
    experts = sorted({f"experts.{name}" for _, _, name in expert_weights(model)})
    parameters = experts if settings.lora_target_parameters is None else _names(settings.lora_target_parameters)
    _check_found("lora_target_parameters", parameters, [name for name, _ in model.named_parameters()], experts)

    # A vision tower has layers with the language model's names, which must be left alone unless it is to train.
    towers = [name for name in non_text_modules(model) if not (with_vision and name in vision_modules(model))]
    excluded = rf"({'|'.join(map(re.escape, towers))})(\..*)?" if towers else None
    present = [name for name, _ in model.named_modules() if not (excluded and re.fullmatch(excluded, name))]
    asked = settings.lora_target_modules
    if isinstance(asked, str) and not re.fullmatch(r"[\w., ]+", asked):
        _check_pattern(asked, present, parameters)
        return {"target_modules": asked, "target_parameters": parameters, "exclude_modules": excluded}

    usual = _default_modules(model, present, bool(parameters), vision_layers(model) if with_vision else [])
    modules = usual if asked is None else _names(asked)
    if meant_for_experts := [name for name in modules if name in _PROJECTIONS and not _matches(name, present)]:
        modules = [name for name in modules if name not in meant_for_experts]
        parameters = parameters if set(parameters) & set(experts) else parameters + experts
    _check_found("lora_target_modules", modules, present, usual)
    if not modules and not parameters:
        raise ValueError("lora_target_modules and lora_target_parameters are both empty, so nothing would train.")
    if asked is not None:
        _check_adaptable(
            model, [name for name in present if any(_matches(target, [name]) for target in modules)], parameters
        )
    return {"target_modules": modules, "target_parameters": parameters, "exclude_modules": excluded}


def _default_modules(model: Any, present: list[str], adapts_parameters: bool, of_vision: list[str]) -> list[str]:
    """Return the shortest names for the layers of mixers, shared experts and dense MLPs that match no other module.

    They also cover the layers `of_vision`.
    """
    chosen = {*replaceable_layers(model), *of_vision} - refused_lora_targets(model, adapts_parameters).keys()
    # PEFT takes a name that the experts' stacked weights have for those too, so these count as taken.
    others = [name for name in present if name not in chosen] + [f"experts.{name}" for name in _PROJECTIONS]
    taken = {ending for name in others for ending in _endings(name)}
    return sorted({next(ending for ending in _endings(name) if ending not in taken) for name in chosen})


def _endings(name: str) -> list[str]:
    """Return the targets that match the module `name`, from its last part to all of it."""
    return [name.split(".", dots)[-1] for dots in range(name.count("."), -1, -1)]


def _check_adaptable(model: Any, names: list[str], parameters: list[str]) -> None:
    """Refuse the modules among `names` that cannot take an adapter, which PEFT would do in many lines or not at all."""
    refused = refused_lora_targets(model, adapts_parameters=bool(parameters), renamed=False)
    for name in names:
        module = model.get_submodule(name)
        if name in refused:
            raise ValueError(f"lora_target_modules names {name}, but {refused[name]}.")
        if getattr(getattr(module, "weight", None), "ndim", 0) < 2:
            raise ValueError(
                f"lora_target_modules names {name.rpartition('.')[2]}, which is a {type(module).__name__} and has no "
                "weight matrix. Name linear layers, or train it in full with lora_modules_to_save."
            )


def _check_pattern(pattern: str, present: list[str], parameters: list[str]) -> None:
    """Refuse a regular expression that matches no module, unless it is meant for experts that get an adapter."""
    owners = [name for name in present if name.endswith(".experts")] if parameters else []
    candidates = present + [f"{owner}.{name}" for owner in owners for name in _PROJECTIONS]
    if pattern.lower() != "all-linear" and not any(re.fullmatch(pattern, name) for name in candidates):
        raise ValueError(
            f"lora_target_modules={pattern!r} matches no module. A regular expression must match all of a name, as "
            "'.*q_proj' does. Mend it, or list names such as q_proj v_proj."
        )


def _names(value: Names) -> list[str]:
    return value.replace(",", " ").split() if isinstance(value, str) else list(value or ())


def _matches(target: str, names: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def _check_found(key: str, targets: list[str], names: list[str], usual: list[str] | None = None) -> None:
    for target in targets:
        if not _matches(target, names):
            way_out = f"Remove it, or choose among such as {', '.join(usual)}." if usual else "Remove it."
            raise ValueError(f"{key} names {target}, which the model does not have. {way_out}")
