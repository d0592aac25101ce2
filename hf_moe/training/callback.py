"""`LoadBalancingCallback`: the routers' figures in the stock Trainer's logs."""

import warnings
from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from hf_moe.kernels import RouterTotals
from hf_moe.layers.losses import balance_loss
from hf_moe.layers.steps import sum_over_ranks
from hf_moe.modeling.mixins import converted_model
from hf_moe.training.auxiliary import TrainingCall, enclosing_call

COLLAPSED = 0.95  # the part of a layer's assignments that the busier half of its experts must not reach


class LoadBalancingCallback(TrainerCallback):
    """Adds the routers' figures to the Trainer's logs, and warns when routing collapses.

    Each figure covers the training steps since the last log, on all ranks, without padding:

    - `load_balancing_loss`: unscaled, so 1 when the load is even. The mean over layers and micro-batches.
    - `router_z_loss`: unscaled too.
    - `lm_loss`: the logged `loss` without those two.
    - `max_expert_load`: the busiest expert of any layer, as a multiple of an even share.
    - `dead_experts`: how many experts, over all layers, no token chose.
    - `dropped_tokens`: the part of the assignments that no expert took.
    - `router_entropy`: of a token's distribution over the experts, in nats.
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._model = converted_model(kwargs["model"], type(self).__name__)
        self._model.base_model.calls = deque(maxlen=64)  # bounded, as an interrupted run leaves it in place
        self._window = _Window(len(self._model.moe_layers()), self._model.moe_config.num_experts, args.device)
        config = self._model.moe_config
        self._may_drop = config.capacity_factor is not None or config.second_expert == "random"
        self._warned = False
        # Reporters such as TensorBoard see only what was added before their turn, and Trainer puts them first.
        if call := enclosing_call(CallbackHandler, "call_event"):
            call["self"].callbacks = sorted(call["self"].callbacks, key=lambda callback: callback is not self)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        calls = self._model.base_model.calls
        while calls:
            self._window.add(calls.pop(), self._may_drop)

    on_step_end = on_substep_end

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        converted_model(kwargs["model"], type(self).__name__).log_history = state.log_history  # for the model card
        logs = kwargs["logs"]
        if "loss" not in logs or "learning_rate" not in logs:  # only the training log is sure to reach every rank
            return
        figures, load = self._window.close(logs["loss"])
        logs.update(figures)
        state.log_history[-1].update(figures)  # Trainer has copied the logs already
        self._model.expert_load = load.tolist()  # likewise
        if state.is_world_process_zero and not self._warned:
            self._warn_if_collapsed(load, state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._model.base_model.calls = None

    def _warn_if_collapsed(self, load: Tensor, step: int) -> None:
        config = self._model.moe_config
        busy = max(config.top_k, config.num_experts // 2)
        assignments = load.sum(1)
        if busy == config.num_experts or assignments.min() < 4 * config.num_experts:  # too few to tell from chance
            return
        share, worst = (load.topk(busy).values.sum(1) / assignments).max(0)
        if share >= COLLAPSED:
            self._warned = True
            warnings.warn(
                f"Routing has collapsed at step {step}: in layer {list(self._model.moe_layers())[worst]}, {busy} of "
                f"the {config.num_experts} experts get {share:.0%} of the tokens, so the others barely train. If it "
                f"stays so, raise load_balancing_coef (now {config.load_balancing_coef}) with balance='loss', or "
                "lower the router's learning rate.",
                stacklevel=1,
            )


class _Window:
    """Sums over the micro-batches since the last log. They stay on the device, so the host never waits for them."""

    def __init__(self, layers: int, num_experts: int, device: torch.device) -> None:
        self._load = torch.zeros(layers, num_experts, dtype=torch.int64, device=device)
        self._sums = torch.zeros(8, device=device)

    @torch.no_grad()
    def add(self, call: TrainingCall, may_drop: bool) -> None:
        device, num_experts = self._load.device, self._load.shape[1]
        totals = RouterTotals(torch.stack([routing.totals.to(device) for routing in call.routings]))
        tokens = totals.tokens.clamp(min=1)
        assignments = kept = totals.counts.sum()
        if may_drop:
            kept = (torch.stack([routing.index.to(device) for routing in call.routings]) < num_experts).sum()
        zero = torch.zeros_like(assignments)
        sums = [
            (totals.tokens[0] > 0),
            balance_loss(totals.counts, totals.probabilities, totals.tokens).mean(),
            (totals.z / tokens).mean(),
            (totals.entropy / tokens).mean(),
            assignments,
            assignments - kept,
            *(call.own_losses or (zero, zero)),
        ]
        self._sums += torch.stack([value.reshape(()).to(self._sums) for value in sums])
        self._load += totals.counts.long()

    def close(self, loss: float) -> tuple[dict[str, float], Tensor]:
        """Return the figures and the (layers, E) assignments over all ranks, and start again."""
        load = sum_over_ranks(self._load).cpu().clone()
        batches, balance, z, entropy, assignments, dropped, task, total = sum_over_ranks(self._sums).tolist()
        self._load.zero_()
        self._sums.zero_()
        batches = max(batches, 1)
        figures = {
            "load_balancing_loss": balance / batches,
            "router_z_loss": z / batches,
            # A ratio needs none of the Trainer's factors. A loss that the Trainer made itself holds no router loss.
            "lm_loss": loss * task / total if total else loss,
            "max_expert_load": (load.amax(1) * load.shape[1] / load.sum(1).clamp(min=1)).max().item(),
            "dead_experts": int((load == 0).sum()),
            "dropped_tokens": dropped / max(assignments, 1),
            "router_entropy": entropy / batches,
        }
        return figures, load
