"""Taking experts out of a model in memory.

No table says which tensors of a family have an entry for each expert. The model is built twice on the meta device, with
the old and the new number of experts, and whatever differs between the two is what must change.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from hf_moe.nn import TopKRouter
from hf_moe.prepare.compiling import is_compiled
from hf_moe.prepare.offload import on_device
from hf_moe.prepare.sites import Site, base_model_of, find_moe, require_moe
from hf_moe.surgery.pruning.counts import set_count

Kept = Mapping[str, Sequence[int]]
"""The experts that stay, in rising order, by the name of their MoE layer."""
_SCALES = ("_scales", "_scale_inv")
"""The scales of a quantized weight stand beside it, under its name and one of these."""


class ExpertAxis(NamedTuple):
    """The axis along which a tensor has an entry for each expert of the MoE layer `layer`."""

    layer: str
    axis: int
    others: range
    """The entries that follow the routed experts', such as a router's for shared or identity experts. They all stay."""

    def entries(self, kept: Kept) -> list[int]:
        """Return the positions along the axis that stay."""
        return [*kept[self.layer], *self.others]


class _Assignment(NamedTuple):
    module: nn.Module
    name: str
    value: Any


class Shrinkage:
    """What differs between a model and the same model with `count` experts in each layer.

    Attributes:
        count: The new number of experts.
        small: The smaller model, on the meta device.
        axes: The parameters and buffers that shrink, by name.
    """

    def __init__(self, model: PreTrainedModel, count: int) -> None:
        self.count = count
        with torch.device("meta"):
            large = type(model)(copy.deepcopy(model.config))
            self.small = type(model)(_resized(model.config, count, {}))
        if {site.num_experts for site in find_moe(self.small)} != {count}:
            raise ValueError(
                f"{model.config.model_type} cannot be pruned: its config states the number of experts under a key that "
                "hf_moe does not know. Quantize the model to make it smaller."
            )
        self.axes = dict(_expert_axes(large, self.small))
        self._sizes = {
            path: {name: new for name, new in vars(small).items() if type(new) is int and new != vars(module)[name]}
            for (path, module), small in zip(large.named_modules(), self.small.modules(), strict=True)
        }

    def apply(self, model: PreTrainedModel, kept: Kept) -> None:
        """Drop all but the `kept` experts from `model`. Memory is freed after each tensor, so little more is needed."""
        for assignment in self._assignments(model, "", kept):
            setattr(*assignment)
        for module in model.modules():
            if isinstance(module, TopKRouter):
                module._step_load.clear()
        if (observer := vars(model.base_model).get("moe_observer")) is not None:
            observer.forget()
            for site, fresh in zip(observer.sites, find_moe(model.base_model), strict=True):
                vars(site).update(vars(fresh))
        for site in find_moe(model):  # The first loan pins any offloaded experts anew, and frees the dropped ones.
            with on_device(site.experts, model.device):
                pass

    @contextmanager
    def tried(self, model: PreTrainedModel, kept: Kept) -> Iterator[None]:
        """Have `model` compute inside the block as if it had only the `kept` experts.

        Each MoE layer is pruned as it is called and restored as it returns, so only one layer's experts exist twice.
        Offloaded experts are pruned once they have reached the model's device.
        """
        restoring = ExitStack()

        def prune(site: Site, *_: Any) -> None:
            restoring.enter_context(on_device(site.experts, model.device))
            for module, name, value in self._assignments(model, site.name, kept):
                restoring.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

        with restoring, ExitStack() as hooks:  # An error skips the hook that restores a layer.
            for site in find_moe(model):
                hooks.enter_context(site.module.register_forward_pre_hook(partial(prune, site)))
                hooks.enter_context(site.module.register_forward_hook(lambda *_: restoring.close()))
            yield

    def _assignments(self, model: PreTrainedModel, path: str, kept: Kept) -> Iterator[_Assignment]:
        """Yield the new value of each attribute that changes in the module `path` of `model`, or below it."""
        copies: dict[int, Any] = {}  # Other models may share the config, so it is replaced and not edited.
        for prefix, module in model.get_submodule(path).named_modules(prefix=path):
            for name, size in self._sizes.get(prefix, {}).items():
                yield _Assignment(module, name, size)
            for name, value in list(vars(module).items()):
                if isinstance(value, PreTrainedConfig):
                    yield _Assignment(module, name, _resized(value, self.count, copies))
            for name, tensor in _tensors(module, recurse=False).items():
                weight_name = next((name.removesuffix(end) for end in _SCALES if name.endswith(end)), name)
                if axis := self.axes.get(f"{prefix}.{name}") or self.axes.get(f"{prefix}.{weight_name}"):
                    yield _Assignment(module, name, _select(tensor, axis.axis, axis.entries(kept)))


def check_shrinkable(model: nn.Module) -> PreTrainedModel:
    """Return the Transformers model inside any wrappers. Raise if its experts cannot be taken out as it is."""
    sites, inner = require_moe(model, "Pruning"), base_model_of(model)
    if inner is None:
        raise TypeError(f"Pruning needs a Transformers model, not a {type(model).__name__}.")
    if getattr(inner, "peft_config", None):
        raise ValueError("The model has an adapter. Merge it first, with merge_and_unload() or `hf-moe export`.")
    if (observer := vars(inner.base_model).get("moe_observer")) is not None and is_compiled(observer):
        raise ValueError("The model is compiled for its present experts. Call prepare_moe(model, compile=False) first.")
    for site in sites:
        weights = list(site.module.parameters())
        if site.exchange is not None or any(isinstance(weight, DTensor) for weight in weights):
            raise ValueError(f"{site.name} is sharded. Prune the model in one process, before it is sharded.")
        if any(weight.is_meta for weight in weights):
            raise ValueError(
                f"The device_map has offloaded {site.name}, whose experts then cannot be taken out. Load the model "
                "with hf_moe.load_moe(..., offload_experts=True)."
            )
    return inner


def _resized(config: PreTrainedConfig, count: int, copies: dict[int, Any]) -> PreTrainedConfig:
    """Return a copy of `config` with `count` experts. `copies` is the memo of `deepcopy`."""
    config = copy.deepcopy(config, copies)
    set_count(vars(config if hasattr(config, "moe") else config.get_text_config()), count)
    return config


def _expert_axes(large: nn.Module, small: nn.Module) -> Iterator[tuple[str, ExpertAxis]]:
    sites, new_tensors = find_moe(large), _tensors(small)
    for name, old in _tensors(large).items():
        if axes := [axis for axis, size in enumerate(new_tensors[name].shape) if size != old.shape[axis]]:
            site = next((site for site in sites if name.startswith(f"{site.name}.")), None)
            if site is None or len(axes) > 1:
                raise ValueError(f"The model cannot be pruned: its {name} does not belong to one layer's experts.")
            yield name, ExpertAxis(site.name, axes[0], range(site.num_experts, old.shape[axes[0]]))


def _tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=recurse)) | dict(module.named_buffers(recurse=recurse))


def _select(tensor: Tensor, axis: int, entries: list[int]) -> Tensor:
    """Return a copy of these `entries` along `axis`. A parameter stays one, of the same class."""
    selected = tensor.data.index_select(axis, torch.tensor(entries, device=tensor.device))
    return type(tensor)(selected, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else selected
