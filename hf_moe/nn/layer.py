"""`MoELayer`: route, dispatch, compute, combine."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hf_moe.compat.wrappers import running_module
from hf_moe.kernels import RouterTotals
from hf_moe.nn.experts import Experts, ModuleExperts
from hf_moe.nn.parallel import Exchange, Schedule
from hf_moe.nn.recompute import GradientRelay, recomputing
from hf_moe.nn.routing import Router, Routing, Tap, adapt, check_num_experts
from hf_moe.nn.steps import call_after_steps


@dataclass
class _Call:
    """What a layer keeps of its last call."""

    routing: Routing
    has_graph: bool
    mask: Tensor | None = None
    counted: bool = False


class MoELayer(nn.Module):
    """A mixture of experts, for any PyTorch model.

    Args:
        router: A `Router`; or any module that maps tokens (T, H) to `(index, weights)`, both (T, k), with -1 for a
            dropped assignment; or a gate in fairscale's form, which returns `(loss, combine, mask)`.
        experts: Stacked `Experts`, a list of modules, or one module as the only expert. A module maps (rows, H) to
            (rows, any width). Their parameters get the attribute `expert = True`.
        group: Spread the experts over this process group. `experts` are then this rank's, and the router chooses
            among all ranks', in rank order.
        schedule: How the ranks of `group` exchange tokens.
        shared_expert: A module that every token passes through, whose output is added.
    """

    _last: _Call | None
    _relay: GradientRelay
    _step_counts: Tensor | None
    _tap: Tap | None = None

    def __init__(
        self,
        router: nn.Module,
        experts: nn.Module | list[nn.Module],
        group: ProcessGroup | None = None,
        *,
        schedule: Schedule | None = None,
        shared_expert: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            experts = ModuleExperts(experts if isinstance(experts, list | tuple | nn.ModuleList) else [experts])
        if not experts.num_experts:
            raise ValueError("experts is empty. Give at least one module.")
        if group is None and schedule is not None:
            raise ValueError(f"{schedule} orders the exchange between ranks. Give a group too, or no schedule.")
        self.router, self.experts, self.shared_expert = router, experts, shared_expert
        self.exchange = None if group is None else Exchange(group, schedule)
        self.__dict__.update(_fresh_state())

    @property
    def routing(self) -> Routing | None:
        """The last call's decision, which `moe_losses` reads."""
        return None if self._last is None else self._last.routing

    @property
    def active_router(self) -> nn.Module:
        """The router that a call would run, without any adapter around it."""
        return running_module(self.router)

    @property
    def num_experts(self) -> int:
        """The number of experts on all ranks together."""
        if isinstance(router := self.active_router, Router):
            return router.num_experts
        return self.experts.num_experts * (1 if self.exchange is None else self.exchange.group.size())

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map tokens (..., H) to (..., output width). Tokens that are zero in `mask` (...) reach no routed expert."""
        *leading, width = x.shape
        tokens = x.reshape(-1, width)
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask has shape {tuple(mask.shape)}; it needs one entry a token, {tuple(x.shape[:-1])}."
                )
            mask = mask.reshape(-1).bool()
        elif self._tap is not None:
            mask = None if self._tap.mask is None else self._tap.mask.to(x.device)
        elif recomputing() and self._last is not None:  # under a checkpoint that is not the model's own
            mask = self._last.mask

        routing, num_experts = self._route(tokens, mask)
        if self.exchange is None:
            check_num_experts(num_experts, self.experts.num_experts)
            y = self.experts(tokens, routing.index, routing.weights)
        else:
            y = self.exchange(self.experts, tokens, routing.index, routing.weights, num_experts)
        y = self.scale_routed(y)
        if self.shared_expert is not None:
            y = y + self.shared_expert(tokens)

        if self._tap is not None:
            self._tap.routing = routing
        elif recomputing():
            y = self._relay.deliver(y, routing)
        else:
            self.record(routing, torch.is_grad_enabled())
        return y.reshape(*leading, y.shape[-1])

    def _route(self, tokens: Tensor, mask: Tensor | None) -> tuple[Routing, int]:
        router, tap = self.active_router, self._tap
        if isinstance(router, Router):
            routing, num_experts = self.router(tokens, mask), router.num_experts
        else:
            routing, num_experts = self.router(tokens), self.num_experts
            if mask is not None and isinstance(routing, Routing):
                raise TypeError(f"{type(router).__name__} returns a Routing without seeing the mask. Subclass Router.")
        if not isinstance(routing, Routing):
            routing = adapt(routing, len(tokens), mask, num_experts)
        if tap is not None and tap.choices is None:
            # This router has ignored the tap, and its formula is unknown. So forced ids keep the weights of its own
            # choices. That serves a recomputation, where the two differ only at near ties.
            if tap.forced is not None and tap.forced.shape == routing.index.shape:
                forced = tap.forced.to(routing.index.device)
                routing = routing._replace(index=forced.where(forced >= 0, routing.index))
            tap.choices = routing.index
        return routing, num_experts

    def record(self, routing: Routing, has_graph: bool, mask: Tensor | None = None) -> None:
        """Keep `routing` as the last call's. `has_graph` is whether autograd saw it, and `mask` is the model's."""
        # nn.Module's own setattr is slow enough to show in generation.
        object.__setattr__(self, "_last", _Call(routing, has_graph, mask))

    def scale_routed(self, y: Tensor) -> Tensor:
        """Return the routed experts' sum `y` (T, width). A subclass may scale it before the shared expert is added."""
        return y

    def routing_for_losses(self) -> Routing:
        """Return the last call's routing, in a form that passes gradients on even under reentrant checkpointing."""
        call = self._last_call()
        if not call.has_graph and self.training and torch.is_grad_enabled():
            call.routing, call.has_graph = self._relay.stand_in(call.routing), True
        return call.routing

    def step_counts(self) -> Tensor:
        """Return each expert's assignments (E,), summed over this optimiser step's calls after which this was asked."""
        call = self._last_call()
        counts = RouterTotals(call.routing.totals.detach()).counts
        if self._step_counts is None:
            call_after_steps(self)
            self._step_counts = counts
        elif not call.counted:
            self._step_counts = self._step_counts + counts
        call.counted = True
        return self._step_counts

    def end_step(self) -> None:
        """Close an optimiser step for `balance="global"` and `"bias"`. PyTorch's optimisers trigger this."""
        self._step_counts = None
        if isinstance(router := self.active_router, Router):
            router.end_step()

    def _last_call(self) -> _Call:
        if self._last is None:
            raise RuntimeError("This MoELayer has not been called yet. Run the model first.")
        return self._last

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | _fresh_state()  # tensors inside a graph cannot be copied


def _fresh_state() -> dict[str, Any]:
    return {"_last": None, "_relay": GradientRelay(), "_step_counts": None, "_tap": None}
