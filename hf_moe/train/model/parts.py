"""Tell a model's parts apart: its language model from its other encoders, and the kinds of its linear layers."""

import inspect
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from hf_moe.prepare.sites import find_moe

_LINEAR = ("Linear", "Conv1D", "Linear4bit")  # not their subclasses, such as a grouped one, which PEFT gets wrong
# How Transformers names what mixes tokens (attention, state spaces, convolutions), and the MLPs that every token uses.
_MIXER_OR_MLP = re.compile("Attention|(MLA|CCAProjection|DeltaNet|Mixer|MambaLayer|ShortConv|MLP|Mlp|Expert)$")
_OF_SOUND = re.compile("audio|speech|sound")


def non_text_modules(model: Any) -> list[str]:
    """Return the names of the outermost modules with weights that text never reaches, such as a vision tower."""
    text = _text_weights(model)

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            weights = set(child.parameters())
            if weights and weights.isdisjoint(text):
                yield prefix + name
            elif not weights <= text:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def vision_modules(model: Any) -> list[str]:
    """Return the names of the outermost modules that only pictures reach: the vision tower and its projector."""
    return [name for name in non_text_modules(model) if not _OF_SOUND.search(name)]


def vision_weights(model: Any) -> set[nn.Parameter]:
    """Return the weights of the `vision_modules`, with those of any adapter on them."""
    return {weight for name in vision_modules(model) for weight in model.get_submodule(name).parameters()}


def freeze_non_text_encoders(model: Any, but_vision: bool = False) -> None:
    """Freeze what text never reaches. It would get no gradient, and DDP would wait for one.

    With `but_vision`, the vision tower and its projector train, whatever else has been frozen.
    """
    trained = vision_weights(model) if but_vision else set()
    for weight in set(model.parameters()) - _text_weights(model):
        weight.requires_grad_(weight in trained)


def vision_layers(model: Any) -> list[str]:
    """Return the names of the linear layers of the `vision_modules` that can take an adapter."""
    towers = {name: model.get_submodule(name) for name in vision_modules(model)}
    uncalled = {layer for tower in towers.values() for layer in uncalled_layers(tower)}
    layers = (layer for name, tower in towers.items() for layer in tower.named_modules(prefix=name))
    return [name for name, layer in layers if type(layer).__name__ in _LINEAR and layer not in uncalled]


def replaceable_layers(model: Any) -> dict[str, nn.Module]:
    """Return, by name, the linear layers of the language model's mixers, shared experts and dense MLPs.

    Routers and routed experts are left out. So is a layer whose owner computes with its weight and does not call it,
    since an adapter on it would have no effect, and a quantized weight would be taken for plain numbers.
    """
    routed = {module for site in find_moe(model) for part in (site.router, site.experts) for module in part.modules()}
    owners = {module for module in model.get_decoder().modules() if _MIXER_OR_MLP.search(type(module).__name__)}
    owners -= routed
    return {
        f"{prefix}.{name}": layer
        for prefix, owner in model.named_modules()
        if owner in owners
        for name, layer in owner.named_children()
        if type(layer).__name__ in _LINEAR and name not in _weights_read_by(owner)
    }


def uncalled_layers(model: nn.Module) -> set[nn.Module]:
    """Return the modules whose weight their owner reads for itself, as a Mamba mixer does that of `dt_proj`."""
    return {
        layer
        for owner in model.modules()
        for name, layer in owner.named_children()
        if type(layer) is nn.Linear and name in _weights_read_by(owner)
    }


def _text_weights(model: Any) -> set[nn.Parameter]:
    if model.config.get_text_config() is model.config:
        return set(model.parameters())
    return {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}


def _weights_read_by(owner: nn.Module) -> set[str]:
    """Return the children whose `weight` the source of `owner` mentions outside its constructor."""
    classes = (cls for cls in type(owner).__mro__ if not cls.__module__.startswith("torch."))
    members = (member for cls in classes for name, member in vars(cls).items() if name != "__init__")
    return {name for member in members if inspect.isfunction(member) for name in _weights_named_in(member)}


@cache
def _weights_named_in(method: Any) -> list[str]:
    return re.findall(r"self\.(\w+)\.weight\b", inspect.getsource(method))
