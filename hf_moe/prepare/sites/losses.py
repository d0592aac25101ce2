"""The routers' losses for a whole model, from the totals of its layers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_moe.config import MoEConfig, check_choice
from hf_moe.kernels import RouterTotals
from hf_moe.nn import MoELayer, Routing, TopKRouter
from hf_moe.nn.routing import balance_loss
from hf_moe.nn.steps import sum_over_ranks
from hf_moe.prepare.sites.find import require_moe
from hf_moe.prepare.sites.site import Call, Site
from hf_moe.prepare.sites.totals import routings, totals_by_part


class MoELosses(NamedTuple):
    """The routers' two losses before any coefficient, each a mean over the layers."""

    balance: Tensor
    """E * sum(f * P), where f is an expert's share of the assignments and P its mean probability: 1 when even."""
    z: Tensor
    """The mean squared logsumexp of the router's logits."""

    def total(
        self, load_balancing_coef: float = MoEConfig.load_balancing_coef, z_loss_coef: float = MoEConfig.z_loss_coef
    ) -> Tensor:
        """Return the weighted sum of the two losses, which is to be added to the task's loss.

        Args:
            load_balancing_coef: Weight of the balance loss.
            z_loss_coef: Weight of the z-loss.
        """
        return load_balancing_coef * self.balance + z_loss_coef * self.z


class MicroBatches(NamedTuple):
    """The micro-batches that follow each other in one pass. Each has its own router losses."""

    lengths: Sequence[int]
    """The number of tokens in each."""
    weights: Sequence[float]
    """The share of each in the pass's losses. They sum to one."""


def moe_losses(module: nn.Module | Iterable[MoELayer], balance: str = "loss") -> MoELosses:
    """Return the routers' losses for the last forward pass. Padding is left out.

    Args:
        module: A converted model, one that `prepare_moe` has readied, any module with `MoELayer`s, or such layers.
        balance: "loss" for each layer's own, "pooled" for one loss over all layers' tokens, "global" for shares taken
            over all ranks and over the micro-batches of this optimiser step, or "bias" or "none" for a balance loss
            of zero.
    """
    check_choice("balance", balance)
    sites = require_moe(module if isinstance(module, nn.Module) else nn.ModuleList(module), "moe_losses")
    return losses_of([(site, site.last_call()) for site in sites], balance)


def losses_of(calls: list[tuple[Site, Call]], balance: str) -> MoELosses:
    """Return the losses of these calls of MoE layers. `balance` is as for `moe_losses`."""
    # Layers of one size are stacked, so that the cost in launches does not grow with the depth.
    found = routings(calls)
    by_size: dict[int, list[tuple[Site, Routing]]] = {}
    for (site, _), routing in zip(calls, found, strict=True):
        by_size.setdefault(site.num_experts, []).append((site, routing))
    if balance == "pooled" and len(by_size) > 1:
        raise ValueError(f"balance='pooled' needs layers of one size, not of {sorted(by_size)} experts. Use 'loss'.")
    per_layer = [_per_layer(same, balance, found[-1].totals.device) for same in by_size.values()]
    balances, zs = per_layer[0] if len(per_layer) == 1 else map(torch.cat, zip(*per_layer, strict=True))
    return MoELosses(balances.mean(), zs.mean())


def joined_losses_of(calls: list[tuple[Site, Call]], balance: str, micro_batches: MicroBatches) -> MoELosses:
    """Return the weighted mean of the losses that the `micro_batches` of a pass would have had one at a time."""
    by_layer = totals_by_part(calls, micro_batches.lengths)
    device = by_layer[-1].device
    totals = RouterTotals(torch.stack([layer.to(device) for layer in by_layer]))
    weights = torch.tensor(micro_batches.weights, dtype=totals.flat.dtype).to(device, non_blocking=True)
    z = (totals.z / totals.tokens.detach()).mean(0)
    if balance == "pooled":
        totals = RouterTotals(totals.flat.sum(0, keepdim=True))
    balances = balance_loss(totals.counts, totals.probabilities, totals.tokens).mean(0) * (balance != "none")
    return MoELosses((balances * weights).sum(), (z * weights).sum())


def joining_obstacle(sites: Sequence[Site], balance: str) -> str | None:
    """Return why `joined_losses_of` cannot serve these layers, as a clause for a message, or None if it can."""
    if balance not in ("loss", "pooled", "none"):
        return f"balance={balance!r} follows the load from one micro-batch to the next"
    if len({site.num_experts for site in sites}) > 1:
        return "its layers differ in their number of experts"
    for site in sites:
        if isinstance(site.module, MoELayer) and (kind := type(site.module.active_router)) is not TopKRouter:
            return f"{kind.__name__} takes its losses over a whole pass"
    return None


def _per_layer(layers: list[tuple[Site, Routing]], balance: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the balance loss and the z-loss of each layer. All have the same number of experts."""
    totals = RouterTotals(torch.stack([routing.totals.to(device) for _, routing in layers]))
    z = totals.z / totals.tokens.detach().clamp(min=1)
    if balance in ("bias", "none"):
        return torch.zeros_like(z), z
    if balance == "pooled":
        totals = RouterTotals(totals.flat.sum(0, keepdim=True))
    counts = totals.counts
    trains = layers[0][0].module.training and torch.is_grad_enabled()
    if balance == "global" and trains:  # Outside training the ranks need not be in step.
        counts = sum_over_ranks(torch.stack([site.step_counts().to(device) for site, _ in layers]))
    losses = balance_loss(counts, totals.probabilities, totals.tokens)
    if balance == "loss" and any(routing.loss is not None for _, routing in layers):
        pairs = zip((routing.loss for _, routing in layers), losses, strict=True)
        losses = torch.stack([usual if own is None else own.to(device) for own, usual in pairs])
    return losses, z
