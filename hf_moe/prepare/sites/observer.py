"""Watching a model's forward passes: each gets the padding mask to its MoE layers, and their routing back."""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from hf_moe.compat.models import is_replica
from hf_moe.prepare.sites.blocks import Blocks
from hf_moe.prepare.sites.find import base_model_of, blocks_around, find_moe, require_moe
from hf_moe.prepare.sites.forward_pass import Force, ForwardPass, InputKeeper
from hf_moe.prepare.sites.losses import MicroBatches
from hf_moe.prepare.sites.row import Row
from hf_moe.prepare.sites.stock import StockSite


class Follower(Protocol):
    """Records or replays the routing of a backbone's passes, those of `generate` too."""

    def begin(self, backbone: nn.Module, inputs: Mapping[str, Any], row: Row | None) -> Force | None:
        """Take note of a pass with these `inputs`, and return what forces its choices, if anything does."""

    def end(self, forward_pass: ForwardPass) -> None:
        """Take note of what the pass chose."""


class Offload(Protocol):
    """Moves tensors between the host and the GPU for a backbone whose experts are offloaded."""

    def begin_pass(self, blocks: int) -> InputKeeper:
        """Take note of a pass through so many blocks, which has a graph."""


class Observer:
    """Watches the forward passes of a `backbone`, the model under the head, whose attribute `moe_observer` it is.

    Attributes:
        sites: The backbone's MoE layers.
        blocks: What runs the decoder blocks, compiled or not.
        offload: What `offload_experts` has installed, if it was called.
        arguments: The names of the backbone's positional arguments.
        listeners: Lists to which each training pass that has a graph is added. Their owners empty them.
        follower: What records or replays the routing, while anything does.
        row: While a batch runs without its padding, the row in which its tokens stand.
        micro_batches: While passes join several micro-batches, those of the next pass.
        serves_router_logits: Whether the latest pass returns the routers' logits from its own record.
    """

    listeners: list[Any]
    follower: Follower | None
    row: Row | None
    micro_batches: MicroBatches | None
    _last: ForwardPass | None
    _of_replicas: dict[int, ForwardPass]

    def __init__(self, backbone: nn.Module) -> None:
        self.sites = find_moe(backbone)
        for site in self.sites:
            site.install()
        self.blocks = Blocks()
        self.offload: Offload | None = None
        self.arguments = tuple(inspect.signature(type(backbone).forward).parameters)[1:]
        self._all_blocks = blocks_around(self.sites, backbone)
        self._moe_blocks = {block: sites for block, sites in self._all_blocks.items() if sites}
        self.serves_router_logits = False
        self.__dict__.update(_fresh_state())

    @property
    def last(self) -> ForwardPass | None:
        """The latest pass. DataParallel runs its replicas on threads of their own, and each has its own."""
        return self._of_replicas.get(threading.get_ident(), self._last) if self._of_replicas else self._last

    def begin(self, backbone: nn.Module, inputs: Mapping[str, Any], mask: Tensor | None) -> ForwardPass:
        """Start a pass of `backbone` on these `inputs`. Close it whatever happens, and `end` it if all went well."""
        force = None if self.follower is None else self.follower.begin(backbone, inputs, self.row)
        if is_replica(backbone):
            blocks = {block: sites for block, sites in blocks_around(find_moe(backbone), backbone).items() if sites}
            forward_pass = self._of_replicas[threading.get_ident()] = ForwardPass(blocks, mask, self.blocks)
            return forward_pass
        self.forget()
        offload = self.offload if torch.is_grad_enabled() and not torch.compiler.is_compiling() else None
        blocks = self._all_blocks if self.blocks.is_compiled or offload is not None else self._moe_blocks
        input_keeper = None if offload is None else offload.begin_pass(len(blocks))
        mask = mask if self.row is None else self.row.is_real
        self._last = ForwardPass(blocks, mask, self.blocks, self.micro_batches, force, input_keeper)
        return self._last

    def end(self, backbone: nn.Module, forward_pass: ForwardPass) -> None:
        """Hand a finished pass to the follower, and to the listeners if it is one that trains."""
        if self.follower is not None:
            self.follower.end(forward_pass)
        if backbone.training and torch.is_grad_enabled() and forward_pass.calls:
            for listener in self.listeners:
                listener.append(forward_pass)

    def forget(self) -> None:
        """Release the last pass, and its routers' logits."""
        if self._last is not None:
            self._last.close()  # A KeyboardInterrupt skips the hook that does this.
            for site in self.sites:
                if isinstance(site, StockSite):
                    site.forget()
        self._last, self._of_replicas = None, {}

    def discard_passes(self) -> None:
        """Release every pass that the listeners have not yet dealt with, since its update has been given up."""
        self.forget()
        for listener in self.listeners:
            listener.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | _fresh_state()  # Tensors inside a graph cannot be copied.


def _fresh_state() -> dict[str, Any]:
    return {"listeners": [], "follower": None, "row": None, "micro_batches": None, "_last": None, "_of_replicas": {}}


def observe(model: nn.Module, user: str) -> Observer:
    """Return the observer of `model`, which gets one if it has none. `user` names the caller in an error."""
    require_moe(model, user)
    inner = base_model_of(model)
    if inner is None:
        raise TypeError(f"{user} needs a Transformers model, not a {type(model).__name__}. Use moe_losses instead.")
    if getattr(inner.config, "is_encoder_decoder", False):
        raise ValueError(f"{user} cannot serve {type(inner).__name__}, an encoder-decoder. Train it without hf_moe.")
    backbone = inner.base_model
    if "moe_observer" not in vars(backbone):
        backbone.moe_observer = Observer(backbone)
        if backbone is inner:  # PEFT calls the `forward` of a model without a head, and so passes over its hooks.
            backbone.forward = update_wrapper(partial(_observed_forward, backbone, backbone.forward), backbone.forward)
        else:
            backbone.register_forward_pre_hook(_before_backbone, with_kwargs=True)
            backbone.register_forward_hook(_after_backbone, always_call=True)
    return backbone.moe_observer


def padding_mask(inputs: Mapping[str, Any]) -> Tensor | None:
    """Return (T,), False for padding, from a backbone's arguments. Their mask covers the cached tokens too."""
    mask, ids, embeddings = inputs.get("attention_mask"), inputs.get("input_ids"), inputs.get("inputs_embeds")
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 3) or (ids is None and embeddings is None):
        return None
    length = ids.shape[-1] if embeddings is None else embeddings.shape[-2]  # type: ignore[union-attr]
    return mask[..., -length:].reshape(-1).bool()


def _before_backbone(backbone: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    observer = backbone.moe_observer
    inputs = dict(zip(observer.arguments, args, strict=False)) | kwargs
    trains = backbone.training and torch.is_grad_enabled()
    if not trains and observer.follower is None and any(isinstance(value, Cache) for value in inputs.values()):
        observer.forget()  # Generation is left alone, and pays nothing for each layer.
        return args, kwargs
    observer.begin(backbone, inputs, padding_mask(inputs))
    # Transformers collects the routers' logits by hooks, each of which would split a compiled block's graph in two.
    observer.serves_router_logits = observer.blocks.is_compiled and _wants_router_logits(backbone, kwargs)
    return args, kwargs | {"output_router_logits": False} if observer.serves_router_logits else kwargs


def _wants_router_logits(backbone: PreTrainedModel, kwargs: Mapping[str, Any]) -> bool:
    config = backbone.config.get_text_config()
    wanted = kwargs.get("output_router_logits", getattr(config, "output_router_logits", False))
    returns_tuple = kwargs.get("return_dict", config.return_dict) is False
    return bool(wanted) and hasattr(config, "output_router_logits") and not returns_tuple


def _after_backbone(backbone: PreTrainedModel, _: tuple, output: Any) -> None:
    observer = backbone.moe_observer
    if (forward_pass := observer.last) is not None:
        forward_pass.close()
        if output is not None:
            observer.end(backbone, forward_pass)
            if observer.serves_router_logits:
                output["router_logits"] = forward_pass.logits()


def _observed_forward(backbone: PreTrainedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _before_backbone(backbone, args, kwargs)
    output = None
    try:
        output = forward(*args, **kwargs)
    finally:
        _after_backbone(backbone, args, output)
    return output
