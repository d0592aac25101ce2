"""`load_moe` opens whatever hf_moe writes or trains from, as it was trained, and `load_packed` opens it quantized."""

import os
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from hf_moe.kernels.formats import check_format
from hf_moe.nn.parallel import Schedule
from hf_moe.prepare.model import prepare_moe
from hf_moe.prepare.offload.loading import Offloading
from hf_moe.prepare.placement import Placement
from hf_moe.prepare.quantization import ExpertQuantizationConfig, load_quantized, quantize_experts
from hf_moe.prepare.sharding import OwnExperts
from hf_moe.prepare.sites import require_moe
from hf_moe.storage import loading
from hf_moe.storage.adapters import apply_adapter, is_adapter, read_adapter_config
from hf_moe.storage.bases import Base, find_base
from hf_moe.storage.loading import (
    Name,
    access_options,
    empty_model,
    file_options,
    find_file,
    load_history,
    load_tokenizer,
    load_weights,
    locate,
    read_config,
    stored_format,
)

Options = dict[str, Any]


def load_moe(
    path: Name,
    *,
    base: Name | None = None,
    is_trainable: bool = False,
    peft_config: Any = None,
    offload_experts: bool = False,
    keep_gib: float = 0,
    expert_parallel_size: int | None = None,
    schedule: Schedule | None = None,
    **options: Any,
) -> Any:
    """Open a mixture of experts as it was trained, and prepare it as `prepare_moe` does.

    A stock, converted or quantized model comes in the class that it was saved from. An adapter comes as a `PeftModel`
    on its own base: at the same commit, in the same class and dtype, and quantized in the same way. If the base's
    folder has changed since, it is refused.

    Args:
        path: A folder or a Hub id. A run's checkpoint will do.
        base: Where an adapter's base is now, if it has moved.
        is_trainable: Whether an adapter is opened for more training.
        peft_config: A new adapter to add, such as a `LoraConfig`. A model that is sharded can take none afterwards.
        offload_experts: Freeze the experts and read them straight into the host's memory, to be used as after
            `offload_experts`. All else goes to the one device that `device_map` names, by default the current GPU.
        keep_gib: As for `offload_experts`.
        expert_parallel_size: Shard the model as `shard_experts` does. Each rank reads only its own experts.
        schedule: As for `shard_experts`.
        **options: For `from_pretrained`, such as `dtype`, `device_map` or `token`. For an adapter, `revision` and
            `subfolder` say where the adapter is, and the others apply to its base.
    """
    path, place = os.path.expanduser(path), file_options(options)
    revision = options.pop("revision", None)
    if offload_experts and expert_parallel_size is not None:
        raise ValueError("offload_experts and expert_parallel_size both place the experts. Give one.")
    placement = _offloading(offload_experts, keep_gib, options) or _sharding(expert_parallel_size, schedule, options)
    if is_adapter(path, revision, **place):
        if peft_config is not None:
            raise ValueError(f"{path} is an adapter already. Leave out peft_config, and set is_trainable to train it.")
        found = find_base(path, revision, base, **place)
        options.pop("subfolder", None)
        inner = load_base(found, placement, **options)
        model = apply_adapter(
            inner, found.name_or_path, path, revision, vocab_size=found.vocab_size, is_trainable=is_trainable, **place
        )
        # The model may have learned a new token to end its turn.
        if inner.can_generate() and (file := find_file(path, GENERATION_CONFIG_NAME, revision, **place)):
            inner.generation_config = GenerationConfig.from_pretrained(os.path.dirname(file))
    elif base is not None:
        raise ValueError(f"{path} is a complete model and no adapter, so it takes no base. Leave that out.")
    else:
        config = read_config(path, revision, **place)
        auto, format = loading.auto_class(config), stored_format(config)
        model = inner = load_checkpoint(path, config, auto, format, placement, revision=revision, **options)
        if peft_config is not None:
            from peft import get_peft_model  # PEFT is optional

            model = get_peft_model(prepare_moe(inner), peft_config, revision=revision)
    if history := load_history(path, revision, **place):
        inner.log_history = history
    model = prepare_moe(model)
    return placement.finish(model) if placement else model


def load_packed(
    name_or_path: Name,
    format: str | None = None,
    *,
    auto_class: Any = None,
    offload_experts: bool = False,
    keep_gib: float = 0,
    **kwargs: Any,
) -> PreTrainedModel:
    """Load an MoE with its experts quantized. Those published in MXFP4, NVFP4, INT4 or FP8 keep every bit.

    A checkpoint that lacks a weight, or whose tensors do not match its config, is refused.

    Args:
        name_or_path: A folder or a Hub id, as for `from_pretrained`.
        format: As for `quantize_experts`. By default it is the checkpoint's own, and the checkpoint must have one.
        auto_class: The class that loads the model. By default it is the one that saved the checkpoint, so that a
            vision-language model keeps its vision tower.
        offload_experts: As for `load_moe`.
        keep_gib: As for `offload_experts`.
        **kwargs: Options for `from_pretrained`, such as `dtype` or `device_map`.
    """
    if (placement := _offloading(offload_experts, keep_gib, kwargs)) is None:
        return load_quantized(name_or_path, format, auto_class=auto_class, **kwargs)
    config = kwargs.get("config") or read_config(name_or_path, **kwargs)
    model = _load_and_place(name_or_path, config, auto_class or loading.auto_class(config), format, placement, kwargs)
    placement.after_loading(model)
    return placement.finish(model)


def load_base(base: Base, placement: Placement | None = None, **options: Any) -> PreTrainedModel:
    """Load an adapter's `base`, quantized as it was in training. `options` are for `from_pretrained`."""
    if base.dtype is not None and options.get("dtype") is None and options.get("torch_dtype") is None:
        options["dtype"] = base.dtype
    if base.model_class.endswith("Classification") or base.config_overrides:
        options["config"] = base.config
    own_choice = options.get("quantization_config") is not None
    format = None if own_choice else base.expert_format
    if format and base.unquantized and not stored_format(base.config):
        options["quantization_config"] = ExpertQuantizationConfig(format, unquantized=base.unquantized)
    options["revision"] = base.revision
    model = load_checkpoint(base.name_or_path, base.config, base.auto_class, format, placement, **options)
    if base.load_in_4bit and not own_choice:
        base.load_in_4bit.apply(model)
    return model


def load_result_tokenizer(
    path: Name, revision: str | None = None, base: Name | None = None, **options: Any
) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer saved with a model or an adapter, or else that of the adapter's base, or else None."""
    tokenizer = load_tokenizer(path, revision, **options)
    if tokenizer is not None or not is_adapter(path, revision, **options):
        return tokenizer
    adapter = read_adapter_config(path, revision, **options)
    if base is None and os.path.isdir(stated := adapter.base_model_name_or_path or ""):
        return load_tokenizer(stated, **options)  # Checking its weights can wait until they are loaded.
    found = find_base(path, revision, base, **options)
    trust = {"trust_remote_code": options.get("trust_remote_code")}
    return load_tokenizer(found.name_or_path, found.revision, **access_options(options), **trust)


def load_checkpoint(
    name: str, config: PreTrainedConfig, auto: Any, format: str | None, placement: Placement | None, /, **options: Any
) -> PreTrainedModel:
    """Load the MoE `name`, and do not prepare it.

    Args:
        name: A folder or a Hub id.
        config: The checkpoint's config.
        auto: The class that loads it.
        format: The format that its experts are to have, unless the `options` hold a `quantization_config`.
        placement: Which experts are read and where they go, if not as `from_pretrained` has it. The caller must
            `finish` it.
        **options: For `from_pretrained`.
    """
    options.setdefault("trust_remote_code", False)
    # Another kind of model is refused before its weights are fetched.
    require_moe(empty_model(config, auto, options["trust_remote_code"]), "load_moe")
    own_choice = options.get("quantization_config") is not None
    if stored_format(config) and not own_choice:
        model = _load_and_place(locate(name), config, auto, format, placement, options)
    else:
        if format and not own_choice:
            options["quantization_config"] = ExpertQuantizationConfig(format)
        model = load_weights(name, config, placement.placing(auto) if placement else auto, **options)
    if placement:
        placement.after_loading(model)
    return model


def _load_and_place(
    name: Name, config: PreTrainedConfig, auto: Any, format: str | None, placement: Placement | None, options: Options
) -> PreTrainedModel:
    """Load the checkpoint with this `config` with its experts in `format`, or else in the one that they have."""
    if placement is None:
        return load_quantized(name, format, auto_class=auto, **options)
    if format is None or stored_format(config) in (None, format):
        return load_quantized(name, format, auto_class=placement.placing(auto), **options)
    check_format(format)
    model = load_quantized(name, auto_class=placement.placing(auto, new_format=format), **options)
    return quantize_experts(model, format)  # They were rounded as they came. This has the model record their format.


def _offloading(offload_experts: bool, keep_gib: float, options: Options) -> Offloading | None:
    """Return the placement that these arguments ask for, if any, and set its `device_map` in the `options`."""
    if not isinstance(offload_experts, bool):
        raise TypeError(f"offload_experts={offload_experts!r} must be True or False.")
    if not offload_experts and keep_gib:
        raise ValueError(f"keep_gib={keep_gib!r} has no effect without offload_experts=True. Add that, or remove it.")
    if not offload_experts:
        return None
    placement = Offloading(keep_gib, options.get("device_map"))
    options["device_map"] = placement.device
    return placement


def _sharding(expert_parallel_size: int | None, schedule: Schedule | None, options: Options) -> OwnExperts | None:
    """Return the placement that these arguments ask for, if any."""
    if expert_parallel_size is not None:
        return OwnExperts(expert_parallel_size, schedule, options.get("device_map"))
    if schedule is not None:
        raise ValueError(f"{schedule} orders the exchange between ranks. Give expert_parallel_size too, or neither.")
    return None
