"""`LoadBalancingCallback` puts the routers' figures in the stock Trainer's logs."""

import warnings
from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_moe.compat.trainer import MeetsTrainer, meet_users_trainer
from hf_moe.kernels import RouterTotals
from hf_moe.nn.routing import Routing, balance_loss
from hf_moe.nn.steps import sum_over_ranks
from hf_moe.prepare.sites import ForwardPass, LayerSite, Observer, Site, base_model_of, observe

COLLAPSED = 0.95
"""Routing has collapsed when the busier half of a layer's experts get this share of its assignments."""
SKIPPED_STEPS = 10
"""This many skipped steps in a row are reported. fp16 often skips the first few, while it finds its loss scale."""


class LoadBalancingCallback(MeetsTrainer, TrainerCallback):
    """Adds the routers' figures to the Trainer's logs, and warns when routing collapses or fp16 skips every step.

    It serves any model that `find_moe` finds layers in, and changes nothing in its training.

    Each figure covers the training steps since the last log, on all ranks, without padding:

    - `load_balancing_loss`: the unscaled mean over layers and micro-batches, which is 1 when the load is even.
    - `router_z_loss`: the z-loss, unscaled too.
    - `lm_loss`: the logged `loss` without those two.
    - `max_expert_load`: the busiest expert of any layer, as a multiple of an even share. With k of E experts
      for each token it cannot pass E / k.
    - `dead_experts`: how many experts, over all layers, no token chose.
    - `dropped_tokens`: the part of the assignments that no expert took.
    - `router_entropy`: the entropy of a token's distribution over the experts, in nats.
    """

    _observer: Observer | None = None
    _passes: deque[ForwardPass]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._stop_listening()
        self._observer = observe(kwargs["model"], type(self).__name__)
        self._observer.listeners.append(self._passes)
        self._window = _Window(self._observer.sites, args.device)
        self._warned = False
        self._skipped_steps = 0
        meet_users_trainer(self)

    def meet(self, trainer: Any) -> None:
        # Reporters such as TensorBoard see only what was added before their turn, and the Trainer puts them first.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        while self._passes:
            self._window.add(self._passes.pop())

    # Before the optimizer's step the GPU is still busy with the backward pass, so the host has time for this.
    on_pre_optimizer_step = on_step_end = on_substep_end

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        skipped = getattr(kwargs.get("optimizer"), "step_was_skipped", False)
        self._skipped_steps = self._skipped_steps + 1 if skipped else 0
        if self._skipped_steps == SKIPPED_STEPS and state.is_world_process_zero:
            warnings.warn(
                f"The last {SKIPPED_STEPS} steps, up to step {state.global_step + 1}, trained nothing: their gradients "
                "overflowed in fp16, though the loss scale was halved each time. Use bf16=True, or float32.",
                stacklevel=1,
            )

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        model: Any = base_model_of(kwargs["model"]) or kwargs["model"]
        model.log_history = state.log_history  # for the model card
        logs = kwargs["logs"]
        if "loss" not in logs or "learning_rate" not in logs:  # only the training log is sure to reach every rank
            return
        figures, load = self._window.close(logs["loss"])
        logs.update(figures)
        state.log_history[-1].update(figures)  # the Trainer has copied the logs already
        model.expert_load = [counts.tolist() for counts in load]  # for the model card too
        if state.is_world_process_zero and not self._warned:
            self._warn_if_collapsed(model, load, state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._observer is not None:
            self._observer.listeners[:] = [other for other in self._observer.listeners if other is not self._passes]
        self._observer, self._passes = None, deque(maxlen=64)  # bounded, as an interrupted run leaves it listening

    def _warn_if_collapsed(self, model: Any, load: list[Tensor], step: int) -> None:
        layers = []
        for site, counts in zip(self._window.sites, load, strict=True):
            busy = max(site.top_k or 1, site.num_experts // 2)
            if busy < site.num_experts and counts.sum() >= 4 * site.num_experts:  # else too few to tell from chance
                layers.append(((counts.topk(busy).values.sum() / counts.sum()).item(), busy, site))
        share, busy, site = max(layers, key=lambda layer: layer[0], default=(0.0, 0, self._window.sites[0]))
        if share >= COLLAPSED:
            self._warned = True
            warnings.warn(
                f"Routing has collapsed at step {step}: in layer {site.index}, {busy} of the {site.num_experts} "
                f"experts get {share:.0%} of the tokens, so the others barely train. {_advice(model, site)}",
                stacklevel=1,
            )


def highest_possible_load(sites: list[Site]) -> float:
    """Return the ceiling of `max_expert_load`, which an expert reaches when every token chooses it: E / k."""
    return max(site.num_experts / (site.top_k or 1) for site in sites)


def _advice(model: Any, site: Site) -> str:
    """Say what would spread the tokens of a collapsed layer again."""
    if not any(weight.requires_grad for weight in site.router.parameters()):
        return (
            "The routers are frozen, and a pretrained one often favours few experts on narrow data. To spread the "
            "tokens, train the routers too, with a load_balancing_coef."
        )
    loss = getattr(model.base_model, "router_loss", None)
    if loss is None or not loss.replaces_stock_loss:
        return "If it stays so, give prepare_moe a load_balancing_coef, or lower the routers' learning rate."
    kind = "" if loss.config is None else " with balance='loss'"
    return (
        f"If it stays so, raise load_balancing_coef (now {loss.settings['load_balancing_coef']}){kind}, or lower the "
        "routers' learning rate."
    )


class _Window:
    """Sums over the micro-batches since the last log. They stay on the device, so the host never waits for them."""

    def __init__(self, sites: list[Site], device: torch.device) -> None:
        self.sites = sites
        self._places = {site.name: place for place, site in enumerate(sites)}
        self._load = torch.zeros(len(sites), max(site.num_experts for site in sites), dtype=torch.int64, device=device)
        self._sums = torch.zeros(8, device=device)

    @torch.no_grad()
    def add(self, forward_pass: ForwardPass) -> None:
        by_size: dict[int, list[tuple[Site, Routing]]] = {}
        for (site, _), routing in zip(forward_pass.calls, forward_pass.routings(), strict=True):
            by_size.setdefault(site.num_experts, []).append((site, routing))
        for num_experts, layers in by_size.items():
            self._add_layers(layers, num_experts, len(layers) / len(forward_pass.calls))
        if forward_pass.own_losses:
            self._sums[6:] += torch.stack([loss.reshape(()).to(self._sums) for loss in forward_pass.own_losses])

    def _add_layers(self, layers: list[tuple[Site, Routing]], num_experts: int, share: float) -> None:
        device = self._load.device
        totals = RouterTotals(torch.stack([routing.totals.to(device) for _, routing in layers]))
        tokens = totals.tokens.clamp(min=1)
        assignments = kept = totals.counts.sum()
        if any(isinstance(site, LayerSite) for site, _ in layers):  # a stock layer drops nothing
            kept = (torch.cat([routing.index.flatten().to(device) for _, routing in layers]) < num_experts).sum()
        means = [
            totals.tokens[0] > 0,
            balance_loss(totals.counts, totals.probabilities, totals.tokens).mean(),
            (totals.z / tokens).mean(),
            (totals.entropy / tokens).mean(),
        ]
        self._sums[:4] += share * torch.stack([value.to(self._sums) for value in means])
        self._sums[4:6] += torch.stack([assignments, assignments - kept]).to(self._sums)
        places = [self._places[site.name] for site, _ in layers]
        if places == list(range(len(self.sites))):
            self._load += totals.counts.long()
        else:
            for place, counts in zip(places, totals.counts.long(), strict=True):
                self._load[place, :num_experts] += counts

    def close(self, loss: float) -> tuple[dict[str, float], list[Tensor]]:
        """Return the figures and each layer's (E,) assignments over all ranks, and start again."""
        table = sum_over_ranks(self._load).cpu().clone()
        load = [counts[: site.num_experts] for site, counts in zip(self.sites, table, strict=True)]
        batches, balance, z, entropy, assignments, dropped, task, total = sum_over_ranks(self._sums).tolist()
        self._load.zero_()
        self._sums.zero_()
        batches = max(batches, 1)
        figures = {
            "load_balancing_loss": balance / batches,
            "router_z_loss": z / batches,
            # A ratio needs none of the Trainer's factors. A loss that the Trainer made itself holds no router loss.
            "lm_loss": loss * task / total if total else loss,
            "max_expert_load": max((counts.max() * len(counts) / counts.sum().clamp(min=1)).item() for counts in load),
            "dead_experts": sum(int((counts == 0).sum()) for counts in load),
            "dropped_tokens": dropped / max(assignments, 1),
            "router_entropy": entropy / batches,
        }
        return figures, load
