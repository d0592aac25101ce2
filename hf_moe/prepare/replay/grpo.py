"""`RoutingReplayMixin`: TRL's `GRPOTrainer` trains on the experts that its rollouts took.

A rollout's route is (tokens, layers, k) on the host, without padding. The routes travel in TRL's batch as a list, which
it shuffles and splits with the rest. The mixin overrides private methods, as they are in TRL 1.20 to 1.21.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional

from hf_moe.compat.trainer import replaced
from hf_moe.prepare.replay.contexts import depth_of, record_routing, replay_routing, text_sites
from hf_moe.prepare.replay.follower import refuse_unless_replayable
from hf_moe.prepare.replay.routes import read_route

ROUTES = "routed_experts"
"""The key of the routes in a batch, and in what a `rollout_func` returns."""
DIFFERING_CHOICES = "routing/differing_choices"


class _Turn(NamedTuple):
    """One sequence of one call of `generate`. A rollout that calls tools takes several turns."""

    tokens: list[int]
    route: Tensor


class RoutingReplayMixin:
    """Makes TRL's `GRPOTrainer` replay its rollouts' routing. It goes before that class among the bases.

    The policy's log-probability and training passes take the experts that each token took when it was generated. The
    reference model routes for itself. The log gains `routing/differing_choices`, the share of those choices that the
    policy would now make otherwise. A pass without gradients over one micro-batch of each update measures it.

    Args:
        args, kwargs: `GRPOTrainer`'s. A `rollout_func` must also return `routed_experts`, as its server gave them.
        routing_replay: False leaves the trainer as TRL made it.
    """

    model: nn.Module
    ref_model: nn.Module | None
    rollout_func: Callable[..., dict[str, Any]] | None
    accelerator: Any
    args: Any
    state: Any
    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, *args: Any, routing_replay: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.routing_replay = routing_replay
        self._turns: list[_Turn] = []
        self._routes: Sequence[Tensor] | None = None  # Those of the rows that TRL is scoring.
        self._policy_adapters: object = None
        self._measures = False
        self._measured_step = -1
        if not routing_replay:
            return
        refuse_unless_replayable(text_sites(self.model, "Routing replay"))
        if self.rollout_func is not None:
            self.rollout_func = partial(self._roll_out_elsewhere, self.rollout_func)
            return
        for key in ("use_vllm", "use_transformers_continuous_batching"):
            if getattr(self, key):
                raise ValueError(
                    f"With {key}=True, TRL does not return the rollouts' routing. Set routing_replay=False, or give a "
                    f"rollout_func that returns {ROUTES}."
                )

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Return TRL's loss, with the routes of the batch replayed."""
        with self.replaying_routes_of(inputs):
            return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]

    @contextmanager
    def replaying_routes_of(self, batch: dict[str, Any]) -> Iterator[None]:
        """Have the policy replay the routes of `batch` whenever TRL scores it inside the block."""
        self._policy_adapters = _adapter_state(self.model)
        with replaced(self, "_routes", batch.get(ROUTES)), replaced(self, "_measures", True):
            yield

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with replaced(self, "_routes", None), replaced(self, "_turns", []):
            batch = super()._generate_and_score_completions(*args, **kwargs)  # type: ignore[misc]
            return batch if self._routes is None else batch | {ROUTES: self._routes}

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        prompts, completions, *others = super()._generate(*args, **kwargs)  # type: ignore[misc]
        if self.routing_replay:
            first_turns, later_turns = self._turns[: len(prompts)], self._turns[len(prompts) :]
            rollouts = zip(prompts, completions, first_turns, strict=True)
            self._routes = [_route_of([*prompt, *rest], turn, later_turns) for prompt, rest, turn in rollouts]
            self._policy_adapters = _adapter_state(self.model)
        return prompts, completions, *others

    def _generate_single_turn(self, prompts: Sequence[Sequence[int]], *args: Any, **kwargs: Any) -> Any:
        generate = partial(super()._generate_single_turn, prompts, *args, **kwargs)  # type: ignore[misc]
        if not self.routing_replay:
            return generate()
        with record_routing(self.model) as routing:
            completions, *others = generate()
        for prompt, completion, experts in zip(prompts, completions, routing.experts.short().cpu(), strict=True):
            without_padding = experts[(experts >= 0).flatten(1).any(1)]
            tokens = [*prompt, *completion]
            self._turns.append(_Turn(tokens, without_padding[: len(tokens) - 1]))
        return completions, *others

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        # With PEFT the reference is the policy's own model, under another adapter or none.
        is_policy = model is not self.ref_model and _adapter_state(self.model) == self._policy_adapters
        if self._routes is not None and is_policy:
            model = partial(self._call_with_replay, model, iter(self._routes))  # TRL calls it on a few rows at a time.
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)  # type: ignore[misc]

    def _roll_out_elsewhere(self, rollout_func: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        output = dict(rollout_func(*args))
        if ROUTES not in output:
            raise ValueError(
                f"rollout_func returned no {ROUTES}. Return one for each row, or set routing_replay=False."
            )
        sites, depth = text_sites(self.model, "Routing replay"), depth_of(self.model)
        rollouts = zip(output["prompt_ids"], output["completion_ids"], output.pop(ROUTES), strict=True)
        turns = [_Turn([*prompt, *rest], read_route(route, sites, depth).short()) for prompt, rest, route in rollouts]
        for tokens, route in turns:
            if len(tokens) - len(route) not in (0, 1):
                raise ValueError(
                    f"rollout_func returned a route of {len(route)} tokens for a rollout of {len(tokens)}. "
                    "It must cover the prompt and the completion."
                )
        self._turns = turns
        return output

    def _call_with_replay(self, model: nn.Module, remaining: Iterator[Tensor], /, **inputs: Any) -> Any:
        counts = inputs["attention_mask"].sum(1).tolist()  # TRL may have masked a completion that was cut short.
        routes = [route[:count] for route, count in zip(islice(remaining, len(counts)), counts, strict=True)]
        # Checking and laying out millions of choices would keep the host busy.
        routes = list(torch.cat(routes).to(inputs["input_ids"].device).split([len(route) for route in routes]))
        if self._measures and not self.model.training:
            self._log_differing_choices(model, inputs, routes)
        elif self._measures and self._measured_step != self.state.global_step:  # All ranks agree on this.
            rows = slice(self.args.per_device_train_batch_size)
            self._log_differing_choices(model, _first_rows(inputs, rows), routes[rows])
            self._measured_step = self.state.global_step
        with replay_routing(self.model, routes):
            return model(**inputs)

    @torch.no_grad()
    def _log_differing_choices(self, model: nn.Module, inputs: dict[str, Any], routes: Sequence[Tensor]) -> None:
        # In evaluation mode the pass draws no random numbers, moves no balance bias and costs no compilation.
        with _in_evaluation_mode(self.model), record_routing(self.model) as free:
            model(**inputs, use_cache=False)
        counts = torch.zeros(2, device=self.accelerator.device)
        for route, own, mask in zip(routes, free.experts, inputs["attention_mask"], strict=True):
            replayed, own = route.to(own.device), own[mask.bool().to(own.device)][: len(route)]
            differs = (replayed[..., None] != own[..., None, :]).all(-1) & (replayed >= 0)
            counts += torch.stack([differs.sum(), (replayed >= 0).sum()]).to(counts)
        differing, total = self.accelerator.reduce(counts, "sum").tolist()
        self._metrics["train" if self.model.training else "eval"][DIFFERING_CHOICES].append(differing / max(total, 1))


@contextmanager
def _in_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch off the modules that are training, for a `with` block. `eval` and `train` would take far longer."""
    training = [vars(module) for module in model.modules() if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def _first_rows(inputs: dict[str, Any], rows: slice) -> dict[str, Any]:
    """Return the inputs of these `rows`. Only a pass that joins micro-batches has more, and that is plain text."""
    if len(inputs["input_ids"]) <= rows.stop:
        return inputs
    return {name: value[rows] if isinstance(value, Tensor) else value for name, value in inputs.items()}


def _route_of(tokens: list[int], first: _Turn, later: Sequence[_Turn]) -> Tensor:
    """Return the route of a rollout's final `tokens`. Each of its turns adds that of the tokens that came since."""
    route = first.route
    for turn in later:
        shared = min(len(turn.tokens), len(tokens))
        if len(turn.route) > len(route) and turn.tokens[:shared] == tokens[:shared]:
            route = torch.cat([route, turn.route[len(route) :]])
    return functional.pad(route, (0, 0, 0, 0, 0, len(tokens) - len(route)), value=-1)


def _adapter_state(model: nn.Module) -> object:
    """Return which adapters of `model` are at work, or None if it has none."""
    layer = next((module for module in model.modules() if isinstance(module, BaseTunerLayer)), None)
    return None if layer is None else (tuple(layer.active_adapters), layer.disable_adapters)
