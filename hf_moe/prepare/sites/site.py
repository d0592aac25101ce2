"""`Site`: one MoE layer of a model, as the losses, the callbacks, the reports and sharding see it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_moe.nn import GShardRouter, MoELayer, Routing, TopKRouter
from hf_moe.nn.parallel import Exchange
from hf_moe.nn.routing import Tap, attach
from hf_moe.prepare.lora.fusion import unfused_wrapper
from hf_moe.prepare.sites.row import LastRow


class Observed(NamedTuple):
    """What a `Tap` recorded of one call, as plain tensors, which can leave a checkpointed or compiled block.

    The first four are a `Routing`'s fields, and the other two a `Tap`'s. All are None if the layer did not run.
    """

    index: Tensor | None = None  # type: ignore[assignment]  # hides tuple.index
    weights: Tensor | None = None
    totals: Tensor | None = None
    loss: Tensor | None = None
    logits: Tensor | None = None
    choices: Tensor | None = None


@dataclass
class Call:
    """One call of a site. A stock site's `routing` is worked out from the rest, and only when it is needed."""

    observed: Observed
    mask: Tensor | None = None
    routing: Routing | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Tensors inside a graph cannot be copied, so a model's copy has no last call.


class Site:
    """One MoE layer of a model. It is a view: what it reports lives on the model's modules.

    Attributes:
        name: The layer's name in the model, without any wrapper's prefix.
        index: The number of its block, or else its place among the model's MoE layers.
        module: The module that holds the router and the experts.
        block: The decoder block around it, which is what Transformers checkpoints. Without one, `module` again.
    """

    def __init__(self, name: str, index: int, module: nn.Module, block: nn.Module) -> None:
        self.name, self.index, self.module, self.block = name, index, module, block

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, num_experts={self.num_experts}, top_k={self.top_k})"

    @property
    def num_experts(self) -> int:
        """The number of experts on all ranks together."""
        raise NotImplementedError

    @property
    def top_k(self) -> int | None:
        """The number of experts that a token uses, or None for a router that does not say."""
        raise NotImplementedError

    @property
    def num_choices(self) -> int:
        """The number of ids that the router's choices can hold. Those past the experts' stand for skipping them."""
        return self.num_experts

    @property
    def router(self) -> nn.Module:
        """The router, with any adapter around it."""
        raise NotImplementedError

    @property
    def experts(self) -> nn.Module:
        """The routed experts, without any adapter around them. Their own parameters are stacked by expert."""
        experts: Any = self.module.experts
        return experts.get_base_layer() if hasattr(type(experts), "get_base_layer") else experts

    @property
    def routing(self) -> Routing | None:
        """The decision of the last forward pass, if there has been one, for each position of its batch."""
        routing, row = self._routing_of_last_call(), vars(self.module).get("_last_row", LastRow()).row
        if routing is None or row is None or len(routing.index) != len(row.source):
            return routing
        index, weights = row.put_back(routing.index, padding=self.num_experts), row.put_back(routing.weights)
        return routing._replace(index=index, weights=weights)

    def _routing_of_last_call(self) -> Routing | None:
        raise NotImplementedError

    def follow(self, last_row: LastRow) -> None:
        """Have `routing` undo the unpadding that `last_row` records."""
        vars(self.module)["_last_row"] = last_row

    def last_call(self) -> Call:
        """Return the last call, in a form that passes gradients on."""
        raise NotImplementedError

    def step_counts(self) -> Tensor:
        """Return each expert's assignments (E,) in this optimiser step so far."""
        raise ValueError(f"balance='global' needs a converted layer, which {self.name} is not. Use 'loss' or 'pooled'.")

    @property
    def exchange(self) -> Exchange | None:
        """The exchange that moves tokens to other ranks' experts, or None if this rank holds them all."""
        return vars(self.experts).get("exchange")

    def spread(self, exchange: Exchange) -> None:
        """Have the experts, of which this rank holds only its own, called through `exchange`, under any adapter."""
        vars(self.experts).update(exchange=exchange, forward=partial(_across_ranks, self.experts))

    def obstacle_to_spreading(self) -> str | None:
        """Return the reason why the experts cannot be divided among ranks, or None if they can."""
        experts = self.experts
        if unfused := unfused_wrapper(self.module.experts):
            return f"have {unfused}, which needs all of them on one rank. Use LoRA on their two weights only"
        lengths = {stack.shape[:1] for stack in experts.parameters(recurse=False)}
        if len(lengths) != 1 or any(buffer.ndim for buffer in experts.buffers()):  # A scalar serves them all.
            return "are not stacked by expert. If another library quantized them, load them with load_packed"
        if getattr(experts, "has_post_expert_norm", False):
            return "end in a norm that needs all of them. Train without expert parallelism"
        return None

    def obstacle_to_replay(self) -> str | None:
        """Return why the router cannot weigh experts that it is given, as a clause for a message, or None if it can."""
        return None if self.top_k else f"{type(self.router).__name__} does not state how many experts a token takes"

    # The rest is for the observer. `open` and `close` run inside a compiled block, so all layers must trace alike.

    def install(self) -> None:
        """Add the hooks through which a `Tap` can watch this layer's calls. Doing it again changes nothing."""

    @property
    def forced_k(self) -> int | None:
        """The number of choices that can be forced on a token, or None if that is unknown."""
        return self.top_k

    def blank(self, tokens: int, device: torch.device) -> Tensor | None:
        """Return (T, k) ids that force no choice, all -1, or None if k is unknown."""
        return None if self.forced_k is None else torch.full((tokens, self.forced_k), -1, device=device)

    def open(self, mask: Tensor | None, forced: Tensor | None) -> None:
        """Attach a `Tap` for one call, with the mask of the real tokens and any choices that the router must make."""
        raise NotImplementedError

    def close(self) -> Observed:
        """Take the tap away, and return what it recorded."""
        raise NotImplementedError

    def record(self, observed: Observed, mask: Tensor | None) -> Call:
        """Keep what was `observed` as the last call, and return that call."""
        raise NotImplementedError


def _across_ranks(experts: Any, x: Tensor, index: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """Stand in for the `forward` of experts that are spread over ranks."""
    stack = next(experts.parameters(recurse=False))
    if not isinstance(stack, DTensor):  # The exchange is calling back, with this rank's plain weights in place.
        return type(experts).forward(experts, x, index, weights, **options)
    return experts.exchange(experts, x, index, weights, len(stack), **options).to(x.dtype)


class LayerSite(Site):
    """An `MoELayer`: a converted model's, or one in any other model."""

    module: MoELayer

    @property
    def num_experts(self) -> int:
        return self.module.num_experts

    @property
    def top_k(self) -> int | None:
        return getattr(self.module.active_router, "top_k", None)

    @property
    def num_choices(self) -> int:
        router = self.module.active_router
        may_lose_a_draw = isinstance(router, GShardRouter) and router.second_expert == "random"
        return 2 * self.num_experts if may_lose_a_draw else self.num_experts

    @property
    def router(self) -> nn.Module:
        return self.module.router

    def _routing_of_last_call(self) -> Routing | None:
        return self.module.routing

    def last_call(self) -> Call:
        return Call(Observed(), routing=self.module.routing_for_losses())

    def step_counts(self) -> Tensor:
        return self.module.step_counts()

    @property
    def exchange(self) -> Exchange | None:
        return super().exchange or self.module.exchange

    def obstacle_to_replay(self) -> str | None:
        kind = type(self.module.active_router)
        # A subclass that overrides one of these two methods makes its own choice, which no tap reaches.
        if isinstance(self.module.active_router, TopKRouter) and all(
            getattr(kind, method).__module__.startswith("hf_moe.") for method in ("forward", "choose")
        ):
            return None
        return f"{kind.__name__} has no formula for the weight of an expert that it did not choose"

    @property
    def forced_k(self) -> int | None:
        return router.top_k if isinstance(router := self.module.active_router, TopKRouter) else None

    def open(self, mask: Tensor | None, forced: Tensor | None) -> None:
        tap = Tap(mask, forced)
        attach(self.module, tap)
        attach(self.module.active_router, tap)

    def close(self) -> Observed:
        tap = self.module._tap
        attach(self.module, None)
        attach(self.module.active_router, None)
        return Observed() if tap is None or tap.routing is None else Observed(*tap.routing, tap.logits, tap.choices)

    def record(self, observed: Observed, mask: Tensor | None) -> Call:
        routing = Routing(*observed[:4])  # type: ignore[arg-type]
        self.module.record(routing, routing.totals.requires_grad, mask)
        return Call(observed, mask, self.module.routing_for_losses())
