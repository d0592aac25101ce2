"""`ForwardPass`: what a model's MoE layers did in one call of its backbone."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hf_moe.compat.models import CHECKPOINT_FUNCTION
from hf_moe.nn import Routing
from hf_moe.prepare.sites.blocks import BlockCall, Blocks, Choices
from hf_moe.prepare.sites.losses import MicroBatches, MoELosses, joined_losses_of, losses_of
from hf_moe.prepare.sites.site import Call, Observed, Site
from hf_moe.prepare.sites.stock import StockSite
from hf_moe.prepare.sites.totals import routings

Force = Callable[[Site], Tensor | None]
"""Gives the experts (T, k) that a layer must take in its next call, with -1 where it is free, or else None."""


class InputKeeper(Protocol):
    """Decides where the inputs of one pass's checkpointed blocks wait for the backward pass."""

    def saving(self, hidden: Tensor) -> AbstractContextManager[None]:
        """Return the context in which the checkpoint of the next block, whose input is `hidden`, must run."""

    def close(self) -> None:
        """Take note that the forward pass has ended."""


class ForwardPass:
    """One forward pass of a backbone. Until it is closed, the blocks' calls go through the `runner`.

    Args:
        blocks: The blocks to wrap, each with its MoE layers.
        mask: (T,), False for padding.
        runner: Runs each block, compiled or not.
        micro_batches: Those that the pass joins, if it holds more than one.
        force: Is asked before each call of an MoE layer, while routing is replayed.
        input_keeper: Takes the inputs of checkpointed blocks, if the model is offloaded.
    """

    def __init__(
        self,
        blocks: Mapping[nn.Module, Sequence[Site]],
        mask: Tensor | None,
        runner: Blocks,
        micro_batches: MicroBatches | None = None,
        force: Force | None = None,
        input_keeper: InputKeeper | None = None,
    ) -> None:
        self._input_keeper = input_keeper
        self.sites = [site for sites in blocks.values() for site in sites]
        self.mask, self._runner, self._micro_batches, self._force = mask, runner, micro_batches, force
        self.calls: list[tuple[Site, Call]] = []
        """The calls of MoE layers, in their order. A model may skip a layer, or loop over it."""
        self.router_loss: Tensor | None = None
        """The routers' losses times their coefficients, in training."""
        self.own_losses: tuple[Tensor, Tensor] | None = None
        """The head's loss without and with the routers', if it computed one."""
        self.lost_graph = False
        """Whether a stock block ran without autograd, as under a reentrant checkpoint that is not the model's own."""
        self._has_graph = torch.is_grad_enabled()
        self._losses: dict[str, MoELosses] = {}
        self._blanks: dict[Hashable, Tensor | None] = {}
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

        # A model under one `torch.compile` needs no wrapper: its graph holds the mask and the choices.
        self._traced = torch.compiler.is_compiling()
        if self._traced:
            for site in self.sites:
                site.open(mask, None if force is None else force(site))
            return
        for site in self.sites:
            site.install()
        for block, sites in blocks.items():
            if getattr(block, "gradient_checkpointing", False) and block.training and torch.is_grad_enabled():
                self._wrap(block, CHECKPOINT_FUNCTION, partial(self._checkpoint_block, block, sites))
            else:
                self._wrap(block, "forward", partial(self._call_block, block, sites))

    def close(self) -> None:
        """Take the wrappers off the blocks."""
        if self._traced:
            self._traced = False
            self._record(self.sites, [site.close() for site in self.sites])
        if self._input_keeper is not None:
            self._input_keeper.close()
        while self._replaced:
            attributes, name, before = self._replaced.pop()
            if before is None:
                del attributes[name]
            else:
                attributes[name] = before

    def routings(self) -> list[Routing]:
        """Return the routing of each call."""
        return routings(self.calls)

    def logits(self) -> tuple[Tensor | None, ...]:
        """Return the router's logits (T, E) of each call."""
        return tuple(call.observed.logits for _, call in self.calls)

    def losses(self, balance: str) -> MoELosses:
        """Return the routers' losses, which are computed once. `balance` is as for `moe_losses`."""
        if balance not in self._losses:
            self._losses[balance] = (
                losses_of(self.calls, balance)
                if self._micro_batches is None
                else joined_losses_of(self.calls, balance, self._micro_batches)
            )
        return self._losses[balance]

    def _wrap(self, block: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self._replaced.append((vars(block), name, vars(block).get(name)))
        vars(block)[name] = partial(wrapper, getattr(block, name))

    def _call_block(
        self, block: nn.Module, sites: Sequence[Site], forward: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._has_graph and not torch.is_grad_enabled() and any(isinstance(site, StockSite) for site in sites):
            self.lost_graph = True
        call = BlockCall(block, sites, partial(forward, **kwargs), args, self.mask, self._blanks, self._forced(sites))
        output, observed = self._runner.run(call, call.initial_choices() if call.forced else (None,) * len(sites))
        self._record(sites, observed)
        return output

    def _checkpoint_block(
        self, block: nn.Module, sites: Sequence[Site], checkpoint: Callable, forward: Callable, *args: Any
    ) -> Any:
        call = BlockCall(block, sites, forward, args, self.mask, self._blanks, self._forced(sites))
        with nullcontext() if self._input_keeper is None else self._input_keeper.saving(call.hidden):
            output, observed = self._runner.run_checkpointed(call, checkpoint)
        self._record(sites, observed)
        return output

    def _forced(self, sites: Sequence[Site]) -> Choices:
        return () if self._force is None else tuple(map(self._force, sites))

    def _record(self, sites: Sequence[Site], observed: list[Observed]) -> None:
        for site, seen in zip(sites, observed, strict=True):
            if seen.index is not None:
                self.calls.append((site, site.record(seen, self.mask)))
