"""The routers' losses for a whole module tree, from the totals that its layers kept in their last call."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_moe.config import MoEConfig, check_choice
from hf_moe.kernels import RouterTotals
from hf_moe.layers.layer import MoELayer
from hf_moe.layers.routing import balance_loss
from hf_moe.layers.steps import sum_over_ranks


class MoELosses(NamedTuple):
    """The unscaled losses, each a mean over layers."""

    balance: Tensor
    """E * sum(f * P), where f is an expert's share of the assignments and P its mean probability: 1 when even."""
    z: Tensor
    """The mean squared logsumexp of the router's logits."""

    def total(
        self, load_balancing_coef: float = MoEConfig.load_balancing_coef, z_loss_coef: float = MoEConfig.z_loss_coef
    ) -> Tensor:
        """What to add to the task's loss."""
        return load_balancing_coef * self.balance + z_loss_coef * self.z


def moe_losses(module: nn.Module | Iterable[MoELayer], balance: str = "loss") -> MoELosses:
    """Return the losses of the last call of every `MoELayer` in `module`. Padding is left out.

    `balance` is "loss" for each layer's own, "pooled" for one loss over all layers' tokens, "global" for shares taken
    over all ranks and over the micro-batches of this optimiser step, or "bias" or "none" for a balance loss of zero.
    """
    check_choice("balance", balance)
    layers = moe_layers(module) if isinstance(module, nn.Module) else list(module)
    if not layers:
        raise ValueError(f"{type(module).__name__} holds no MoELayer, so it has no losses. Convert the model first.")
    # Layers of one size are stacked, so that the cost in launches does not grow with the depth.
    by_size: dict[int, list[MoELayer]] = {}
    for layer in layers:
        by_size.setdefault(layer.num_experts, []).append(layer)
    if balance == "pooled" and len(by_size) > 1:
        raise ValueError(f"balance='pooled' needs layers of one size, not of {sorted(by_size)} experts. Use 'loss'.")
    device = layers[-1].routing_for_losses().totals.device
    per_layer = [_per_layer(same, balance, device) for same in by_size.values()]
    balances, zs = per_layer[0] if len(per_layer) == 1 else map(torch.cat, zip(*per_layer, strict=True))
    return MoELosses(balances.mean(), zs.mean())


def moe_layers(module: nn.Module) -> list[MoELayer]:
    return [layer for layer in module.modules() if isinstance(layer, MoELayer)]


def _per_layer(layers: list[MoELayer], balance: str, device: torch.device) -> tuple[Tensor, Tensor]:
    routings = [layer.routing_for_losses() for layer in layers]
    totals = RouterTotals(torch.stack([routing.totals.to(device) for routing in routings]))
    z = totals.z / totals.tokens.detach().clamp(min=1)
    if balance in ("bias", "none"):
        return torch.zeros_like(z), z
    if balance == "pooled":
        totals = RouterTotals(totals.flat.sum(0, keepdim=True))
    counts = totals.counts
    if balance == "global" and layers[0].training and torch.is_grad_enabled():  # else ranks need not keep in step
        counts = sum_over_ranks(torch.stack([layer.step_counts().to(device) for layer in layers]))
    losses = balance_loss(counts, totals.probabilities, totals.tokens)
    if balance == "loss" and any(routing.loss is not None for routing in routings):
        pairs = zip(routings, losses, strict=True)
        losses = torch.stack([usual if routing.loss is None else routing.loss.to(device) for routing, usual in pairs])
    return losses, z
