"""What a converted model does beyond the dense one. Each mixin goes before a dense class; see `classes.py`."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, distributed, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_moe.checkpoints.trained import load_trained, save_trained
from hf_moe.config import MoEConfig
from hf_moe.hub import push_model
from hf_moe.layers import moe_losses
from hf_moe.modeling.configuration import SENTINEL
from hf_moe.parallel import Schedule
from hf_moe.sharding import load_sharded
from hf_moe.training.auxiliary import TrainingCall, label_share
from hf_moe.upcycling.families import family_of
from hf_moe.upcycling.mlp import MoEMLP, freezes_dense, moe_from_mlp

TAGS = ["hf_moe", "moe"]


class MoEModel(PreTrainedModel):
    """Any converted model."""

    dense_class: ClassVar[type[PreTrainedModel]]
    trunk_class: ClassVar[type[PreTrainedModel]]
    forward_arguments: ClassVar[tuple[str, ...]]
    model_tags: list[str] | None
    _keep_in_fp32_modules_strict = ("balance_bias",)
    _prepared = False

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        implementation = self.get_correct_experts_implementation(config._experts_implementation)
        config._experts_implementation = "eager"  # a head builds a dense trunk, which refuses the sentinel
        super().__init__(config, *args, **kwargs)
        config._experts_implementation = implementation
        already_converted = isinstance(self.base_model, Trunk) and self.base_model is not self  # built by AutoModel
        self.adopt({} if already_converted else build_layers(self, self.moe_config))

    @property
    def moe_config(self) -> MoEConfig:
        return MoEConfig.from_dict(self.config.moe)

    def moe_layers(self) -> dict[int, MoEMLP]:
        """The MoE layers, by the index of their block."""
        blocks = family_of(self.config).blocks(self)
        return {index: blocks[index].mlp for index in sorted(self.config.moe["layers"] or range(len(blocks)))}

    def adopt(self, layers: dict[int, MoEMLP]) -> None:
        """Put `layers` in place of the dense MLPs of those blocks."""
        self.config.moe = self.moe_config.to_dict()  # with every field, as forward reads them without defaults
        for index, layer in layers.items():
            family_of(self.config).blocks(self)[index].mlp = layer
        become(self.base_model, self.trunk_class)
        # Transformers records, as it builds a class, which outputs that class can return: hidden states, for one.
        PreTrainedModel.__init__(object.__new__(self.trunk_class), self.config)
        self.model_tags = list(dict.fromkeys([*(self.model_tags or []), *TAGS]))
        self._freeze()

    @classmethod
    def from_pretrained(
        cls, *args: Any, expert_parallel_size: int | None = None, schedule: Schedule | None = None, **kwargs: Any
    ) -> Any:
        """Load as Transformers does. With `expert_parallel_size`, each rank reads only its own experts."""
        if wants_sharding(expert_parallel_size, schedule):
            return load_sharded(cls, expert_parallel_size, schedule, *args, **kwargs)
        load = super().from_pretrained
        if hasattr(kwargs.get("config"), "trained_only"):
            load = partial(load_trained, load)
        loaded = load(*args, **kwargs)
        (loaded[0] if kwargs.get("output_loading_info") else loaded)._freeze()  # loading makes every weight trainable
        return loaded

    def save_pretrained(self, save_directory: Any, *args: Any, trained_only: bool = False, **kwargs: Any) -> None:
        """Save as Transformers does. With `trained_only`, leave out the weights that are still the dense model's."""
        if trained_only:
            save_trained(partial(super().save_pretrained, save_directory, *args), self, save_directory, **kwargs)
        else:
            super().save_pretrained(save_directory, *args, **kwargs)

    def push_to_hub(self, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        """Upload the model with its card. See `hub.push_model`."""
        return push_model(self, repo_id, *args, **kwargs)

    def get_correct_experts_implementation(self, requested_experts: str | None) -> str:
        if requested_experts not in (None, SENTINEL, "hf_moe", "eager"):
            raise ValueError(
                f"experts_implementation={requested_experts!r} does not apply to a converted model. "
                "Use 'hf_moe' for the kernels, or 'eager' for plain PyTorch."
            )
        return "eager" if requested_experts == "eager" else SENTINEL

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing. Transformers calls this after reading the stub, and would then save our source with the model."""

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    @property
    def _is_accelerate_prepared(self) -> bool:
        # An evaluation before training sets this, and accelerate would then skip DDP: each rank would train alone.
        return self._prepared and not (distributed.is_available() and distributed.is_initialized())

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self._prepared = prepared

    def _get_name(self) -> str:
        return self.dense_class.__name__  # Trainer looks this up to decide whether label smoothing shifts the labels

    def _init_weights(self, module: nn.Module) -> None:
        """Transformers calls this for the weights that a checkpoint lacks."""
        if type(module).__module__.startswith("hf_moe.layers") and hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
        else:
            super()._init_weights(module)

    def _argument(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        position = self.forward_arguments.index(name)
        return args[position] if position < len(args) else kwargs.get(name)

    def _freeze(self) -> None:
        config, layers = self.moe_config, self.moe_layers().values()
        if freezes_dense(config):
            for module in filter(None, [self.base_model, self.get_output_embeddings()]):  # a classifier's head is new
                module.requires_grad_(False)
            for layer in layers:
                layer.requires_grad_(True)
        if config.expert_rank is not None:
            for layer in layers:
                layer.experts.get_submodule("base").requires_grad_(False)


class Trunk(MoEModel):
    """The model under the head: it hands the padding to the MoE layers, and collects their losses."""

    last_call: TrainingCall | None = None
    calls: deque[TrainingCall] | None = None
    """If set, each training pass is added to it, DataParallel's replicas' too. The callback sets and empties it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        settings, layers = self.config.moe, self.moe_layers()
        mask = self._argument("attention_mask", args, kwargs)
        # Padding matters only to the losses and to capacity. Otherwise it is routed like any token, which costs
        # generation nothing and gives the dense logits at every position.
        matters = self.training or settings["capacity_factor"] or settings["eval_capacity_factor"]
        mask = mask.flatten(0, -2).bool() if matters and isinstance(mask, Tensor) and mask.ndim in (2, 3) else None
        eager = self.config._experts_implementation == "eager"
        for layer in layers.values():
            layer.expect(mask, eager)
        if not self.training:
            return super().forward(*args, **kwargs)

        if self.gradient_checkpointing and not torch.compiler.is_compiling():  # compiled code saves the mask itself
            blocks = family_of(self.config).blocks(self)
            for index, layer in layers.items():
                blocks[index]._gradient_checkpointing_func = partial(
                    layer.checkpoint, self._gradient_checkpointing_func
                )
        output = super().forward(*args, **kwargs)

        losses = moe_losses(layers.values(), settings["balance"])
        router_loss = losses.total(settings["load_balancing_coef"], settings["z_loss_coef"])
        self.last_call = call = TrainingCall([layer.routing_for_losses() for layer in layers.values()], router_loss)
        if self.calls is not None and torch.is_grad_enabled():
            self.calls.append(call)
        return _with_first(output, call.carry(output[0], replica=getattr(self, "_is_replica", False)))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"last_call": None, "calls": None}  # tensors inside a graph cannot be copied


class CausalLM(MoEModel):
    """Adds the routers' losses in `loss_function`, which generation never reaches and patched forwards still call."""

    _task_loss_function = PreTrainedModel.loss_function.fget  # torch.compile cannot follow super() to a property

    @property
    def loss_function(self) -> Callable[..., Tensor]:
        task_loss = self._task_loss_function()
        return partial(self._training_loss, task_loss) if self.base_model.training else task_loss

    @loss_function.setter
    def loss_function(self, function: Callable[..., Tensor]) -> None:
        self._loss_function = function

    def _training_loss(
        self, task_loss: Callable[..., Tensor], logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        loss, items = task_loss(logits, labels, *args, **kwargs), kwargs.get("num_items_in_batch")
        share = 1.0 if items is None else label_share(labels, kwargs.get("shift_labels"), items).to(loss.device)
        call = self.base_model.last_call
        return loss if call is None else call.add_to(loss, share)


class Classifier(MoEModel):
    """Adds the routers' losses whole, as Transformers' classifiers take a plain mean over the micro-batch."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        if self._argument("labels", args, kwargs) is None or not self.base_model.training:
            return output
        return _with_first(output, self.base_model.last_call.add_to(output[0]))


def converted_model(model: nn.Module, user: str) -> MoEModel:
    """The converted model inside any wrappers, for `user`, which needs one."""
    for module in model.modules():
        if isinstance(module, MoEModel):
            return module
    raise ValueError(f"{user} needs a converted model, not a {type(model).__name__}. Call convert_to_moe first.")


def build_layers(model: PreTrainedModel, config: MoEConfig, experts: range | None = None) -> dict[int, MoEMLP]:
    """The MoE layers for a dense `model`, which stays as it is."""
    blocks = family_of(model.config).blocks(model)
    if config.layers is not None and max(config.layers) >= len(blocks):
        raise ValueError(
            f"layers={list(config.layers)} names layer {max(config.layers)}, but the model has {len(blocks)}. "
            f"Use indexes from 0 to {len(blocks) - 1}."
        )
    indexes = config.layers or range(len(blocks))
    return {index: moe_from_mlp(blocks[index].mlp, model.config, config, index, experts) for index in indexes}


def wants_sharding(expert_parallel_size: int | None, schedule: Schedule | None) -> TypeGuard[int]:
    if expert_parallel_size is None and schedule is not None:
        raise ValueError(f"{schedule} orders the exchange between ranks. Give expert_parallel_size too, or neither.")
    return expert_parallel_size is not None


def become(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the class of `module` to a subclass."""
    module.__class__ = cls
    if "_old_forward" in vars(module):  # the hook of a `device_map` holds on to the forward that it wrapped
        vars(module)["_old_forward"] = cls.forward.__get__(module)


def _with_first(output: Any, value: Tensor) -> Any:
    if isinstance(output, tuple):
        return (value, *output[1:])
    first, *others = output.keys()
    return type(output)(**{first: value}, **{key: output[key] for key in others})
