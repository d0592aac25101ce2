"""Running a model on calibration data, and recording what its experts compute.

T counts a batch's tokens, S the sampled tokens, E the experts, k those that a token uses, and C a token's candidates:
its k experts, and then the next best. What is kept has a fixed size and stays on each layer's device, so the host waits
once for a batch and not for each layer.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_moe.nn import SigmoidRouter, TopKRouter
from hf_moe.nn.routing import Tap, attach
from hf_moe.prepare.offload import on_device
from hf_moe.prepare.sites import Site, StockSite, base_model_of, padding_mask, require_moe
from hf_moe.reports.measure import evaluating

SAMPLE_TOKENS = 32_768
"""The size of the uniform sample of tokens for which the next-best experts are run too."""
NEXT_BEST = 8
"""The number of experts that a sampled token runs beyond its own."""
LEAST_TOKENS_PER_EXPERT = 32
"""With fewer on average, chance alone moves an expert's count by more than a sixth."""
BATCH_TOKENS = 4096
"""A batch of this size keeps a GPU busy, and takes about 1 GiB in a model of width 2,048."""
OFFLOADED_BATCH_TOKENS = 16_384
"""Offloaded experts are copied once for each batch, so those should be longer."""
_TOKENS_AT_ONCE = 1024  # whose candidates' outputs are held in float32


class Sample(NamedTuple):
    """What the candidates of some tokens compute in one layer."""

    candidates: Tensor
    """(S, C): the experts in the router's order of preference. E stands for an assignment that reached none."""
    weights: Tensor
    """(S, C): the router's weights for the first k, and on the same scale those that it would give the others."""
    gram: Tensor
    """(S, C, C): the products of the candidates' outputs, which give the norm of any weighted sum of them."""
    hidden_norms: Tensor
    """(S, 1): the norm of each token's hidden state before the layer's block or after it, whichever is less."""


@dataclass(frozen=True)
class LayerRecord:
    """What one layer's experts did on the calibration data. A contribution is an output times its routing weight."""

    top_k: int
    tokens: Tensor
    """(E,): the number of tokens that chose each expert."""
    norms: Tensor
    """(E,): the sum of the norms of each expert's contributions."""
    squared_norms: Tensor
    """(E,): the sum of their squares."""
    sample: Sample


def check_enough(tokens: int, sites: list[Site]) -> None:
    """Raise unless so many `tokens` are enough to rank the experts of these layers."""
    needed = max(-(-LEAST_TOKENS_PER_EXPERT * site.num_experts // (site.top_k or 1)) for site in sites)
    if tokens < needed:
        raise ValueError(
            f"The calibration data has {tokens:,} tokens, too few to rank {sites[0].num_experts} experts. Give at "
            f"least {needed:,} tokens, so that an expert gets {LEAST_TOKENS_PER_EXPERT} on average."
        )


def calibrate(
    model: nn.Module, batches: Iterable[Mapping[str, Any]], sample_tokens: int = SAMPLE_TOKENS
) -> dict[str, LayerRecord]:
    """Run the backbone of `model` on `batches`, and return the record of each MoE layer by its name."""
    inner: Any = base_model_of(model)
    with evaluating(model), Recording(model, sample_tokens) as recording:
        for batch in batches:
            if not isinstance(batch, Mapping):
                raise TypeError(f"batches must yield dicts such as {{'input_ids': ids}}, not a {type(batch).__name__}.")
            inputs = {name: value for name, value in batch.items() if name != "labels"}
            inner.base_model(**to_device(inputs, inner.device) | {"use_cache": False})
    check_enough(recording.tokens, recording.sites)
    return recording.records()


class Recording(ExitStack):
    """Records the passes of `model` until its `with` block ends. They must run in eval mode, without gradients."""

    def __init__(self, model: nn.Module, sample_tokens: int = SAMPLE_TOKENS) -> None:
        super().__init__()
        self.sites = require_moe(model, "Pruning")
        inner: Any = base_model_of(model)
        self._reservoir = _Reservoir(inner.base_model, sample_tokens)
        self._recorders = [_Recorder(site, self._reservoir) for site in self.sites]
        # It comes first, and so sees the mask before any other hook replaces it.
        self.enter_context(inner.base_model.register_forward_pre_hook(self._begin, with_kwargs=True, prepend=True))
        for recorder in self._recorders:
            recorder.attach(self)

    @property
    def tokens(self) -> int:
        """The number of tokens so far, without padding."""
        return self._reservoir.seen

    def records(self) -> dict[str, LayerRecord]:
        """Return the record of each MoE layer by its name."""
        return {recorder.site.name: recorder.record() for recorder in self._recorders}

    def _begin(self, _backbone: nn.Module, _args: tuple, kwargs: dict[str, Any]) -> None:
        self._reservoir.begin(padding_mask(kwargs))


def to_device(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return `batch` with its tensors on `device`."""
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


class _Draw(NamedTuple):
    """The part that one batch takes in the sample."""

    is_real: Tensor
    """(T,): False for padding."""
    tokens: Tensor
    """The tokens that enter the sample."""
    slots: Tensor
    """Their places in it."""


class _Reservoir:
    """Draws one uniform sample of tokens for all layers, from batches whose number is not known."""

    def __init__(self, backbone: nn.Module, size: int) -> None:
        self.size, self.seen = size, 0
        self._backbone, self._generator = backbone, torch.Generator().manual_seed(0)
        self.begin(None)

    def begin(self, mask: Tensor | None) -> None:
        """Start a batch. `mask` (T,) is False for its padding."""
        self._mask = mask
        self._draws: dict[torch.device, _Draw] = {}
        self.calls: Counter[str] = Counter()
        """How often each layer has run on this batch. Some models loop over their layers."""

    def draw(self, tokens: int, device: torch.device) -> _Draw:
        """Return the present batch's draw, for a layer on `device` that gets so many `tokens`."""
        if not self._draws:
            self._draws[torch.device("cpu")] = self._new_draw(tokens)
        if device not in self._draws:
            self._draws[device] = _Draw(*(part.to(device) for part in self._draws[torch.device("cpu")]))
        if len(self._draws[device].is_real) != tokens:
            raise ValueError("Pruning needs every MoE layer to see every token of a batch. Calibrate on text alone.")
        return self._draws[device]

    def _new_draw(self, tokens: int) -> _Draw:
        # A prepared model may have joined the batch's tokens into one row.
        row = getattr(vars(self._backbone).get("moe_observer"), "row", None)
        mask = self._mask if row is None else row.is_real
        is_real = torch.ones(tokens, dtype=torch.bool) if mask is None else mask.cpu()
        real = is_real.nonzero()[:, 0]
        numbers, self.seen = self.seen + torch.arange(len(real)), self.seen + len(real)
        # Once the sample is full, token n draws a slot from 0 to n, and replaces the token there if that slot exists.
        drawn = (torch.rand(len(real), generator=self._generator, dtype=torch.float64) * (numbers + 1)).long()
        slots = numbers.where(numbers < self.size, drawn)
        by_slot = dict(zip(slots[slots < self.size].tolist(), real[slots < self.size].tolist(), strict=True))
        return _Draw(is_real, *(torch.tensor(list(part), dtype=torch.long) for part in (by_slot.values(), by_slot)))


class _Recorder:
    """Records one MoE layer, through hooks on its router and its experts."""

    def __init__(self, site: Site, reservoir: _Reservoir) -> None:
        self.site, self._reservoir = site, reservoir
        self._totals: Tensor | None = None
        self._samples: list[Sample] = []  # one for each call of the layer in a pass
        self._in_block: list[tuple[tuple[Tensor, Tensor, Tensor], _Draw]] = []  # all but their `hidden_norms`
        self._preferences: Callable[[], tuple[Tensor, Tensor]]
        self._call: tuple[Tensor, ...]
        self._loan = ExitStack()  # Offloaded weights are fetched once for both calls of the experts.
        self._routers = [site.router]
        if not isinstance(site, StockSite):  # An adapter may hold the router, or a trained copy of it.
            self._routers = [module for module in site.router.modules() if isinstance(module, TopKRouter)]
        if not self._routers:
            raise ValueError(f"The experts of {site.name} cannot be ranked, since its router is no TopKRouter.")

    def attach(self, stack: ExitStack) -> None:
        """Register the hooks, which last as long as `stack`."""
        experts = self.site.module.get_submodule("experts")
        stack.push(self._loan)  # An error skips the hook that ends it.
        for router in self._routers:
            stack.enter_context(router.register_forward_pre_hook(self._before_router, with_kwargs=True))
        stack.enter_context(experts.register_forward_pre_hook(self._before_experts, with_kwargs=True))
        stack.enter_context(experts.register_forward_hook(self._after_experts))
        stack.enter_context(self.site.block.register_forward_hook(self._after_block, with_kwargs=True))

    def record(self) -> LayerRecord:
        """Return what has been recorded."""
        if self._totals is None:
            raise ValueError(f"No token of the calibration data reached {self.site.name}. Give data that it routes.")
        if not self._totals.isfinite().all():
            raise ValueError(f"The experts of {self.site.name} give NaN or infinity. Load the model in a wider dtype.")
        filled = [[part[: self._reservoir.seen] for part in sample] for sample in self._samples]
        parts = filled[0] if len(filled) == 1 else [torch.cat(calls) for calls in zip(*filled, strict=True)]
        tokens, norms, squared_norms = self._totals[:, :-1]
        return LayerRecord(self._top_k, tokens, norms, squared_norms, Sample(*parts))

    def _before_router(self, router: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._preferences = partial(_preferences, self.site, router, args, kwargs)

    def _before_experts(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._call = x, index, _ = (*args, *kwargs.values())
        self._loan.enter_context(on_device(self.site.experts, x.device))
        return _one_expert_each(x, index), {}

    def _after_experts(self, experts: nn.Module, _: tuple, outputs: Tensor) -> Tensor:
        (x, index, weights), num_experts = self._call, self.site.num_experts
        outputs, weights = outputs.unflatten(0, index.shape), weights.float()
        draw, self._top_k = self._reservoir.draw(len(x), x.device), index.shape[1]
        # Routers mark a skipped assignment with a number that no expert has, or with a weight of zero.
        chosen = index.long().where((index >= 0) & (index < num_experts) & (weights != 0), num_experts)

        norms = weights.abs() * torch.linalg.vector_norm(outputs, dim=-1, dtype=torch.float32)
        counted = chosen.where(draw.is_real[:, None], num_experts).flatten()
        figures = torch.stack([torch.ones_like(norms), norms, norms.square()]).flatten(1)
        # A batch is summed by itself, since one token's figures would round away beside the totals of millions.
        totals = norms.new_zeros(3, num_experts + 1).index_add_(1, counted, figures)
        self._totals = totals if self._totals is None else self._totals + totals

        if len(rows := draw.tokens):
            logits, ranking = (each[rows, :num_experts].float() for each in self._preferences())
            others = functional.pad(ranking, (0, 1)).scatter(1, chosen[rows], -torch.inf)[:, :-1]
            next_best = others.topk(min(NEXT_BEST, num_experts - self._top_k)).indices
            theirs = outputs[rows, :0]
            if next_best.numel():
                theirs = experts.forward(*_one_expert_each(x[rows], next_best)).unflatten(0, next_best.shape)
            candidates, gram = torch.cat([chosen[rows], next_best], dim=1), _gram(outputs[rows], theirs)
            self._in_block.append(((candidates, _extend_weights(weights[rows], logits, candidates), gram), draw))
        self._loan.close()
        del self._call, self._preferences
        return (weights.to(outputs.dtype)[:, None] @ outputs)[:, 0]

    def _after_block(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Tensor | tuple) -> None:
        states = args[0] if args else kwargs["hidden_states"], output if isinstance(output, Tensor) else output[0]
        for parts, draw in self._in_block:
            rows = (each.to(draw.tokens.device).reshape(len(draw.is_real), -1)[draw.tokens] for each in states)
            before, after = (torch.linalg.vector_norm(each, dim=1, keepdim=True, dtype=torch.float32) for each in rows)
            self._keep(Sample(*parts, hidden_norms=before.minimum(after)), draw)
        self._in_block.clear()

    def _keep(self, new: Sample, draw: _Draw) -> None:
        call = self._reservoir.calls[self.site.name]
        self._reservoir.calls[self.site.name] += 1
        if call == len(self._samples):
            self._samples.append(Sample(*(part.new_zeros(self._reservoir.size, *part.shape[1:]) for part in new)))
        for kept, part in zip(self._samples[call], new, strict=True):
            kept[draw.slots] = part


def _one_expert_each(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the arguments for which experts give each assignment's own output, unweighted, in a row of its own."""
    return x.repeat_interleave(index.shape[1], 0), index.reshape(-1, 1), x.new_ones(index.numel(), 1)


def _gram(own: Tensor, next_best: Tensor) -> Tensor:
    """Return the products (S, C, C) of the outputs of the tokens' `own` experts (S, k, H) and of their `next_best`."""
    pieces = zip(own.split(_TOKENS_AT_ONCE), next_best.split(_TOKENS_AT_ONCE), strict=True)
    return torch.cat([every @ every.mT for every in (torch.cat(piece, dim=1).float() for piece in pieces)])


def _preferences(site: Site, router: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the logits (T, E) of one call of a router, and the values (T, E) by which it ranks the experts."""
    if isinstance(router, TopKRouter):
        logits = _own_logits(router, args, kwargs)
        scores = logits.sigmoid() if isinstance(router, SigmoidRouter) else logits.softmax(-1)
        return logits, logits if router.balance_bias is None else scores + router.balance_bias
    with _LastTopK(site.num_experts) as spy:
        output = router.forward(*args, **kwargs)
    parts = [output] if isinstance(output, Tensor) else output[:3]
    logits = max((part for part in parts if part.is_floating_point()), key=lambda part: part.shape[-1]).flatten(0, -2)
    ranking = logits if spy.values is None else spy.values.flatten(0, -2)
    return logits if getattr(site, "has_logits", True) else logits.log(), ranking


def _own_logits(router: TopKRouter, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """Return the logits of one call. It goes through `forward`, which is where offloaded weights are fetched."""
    earlier, tap = router._tap, Tap()
    attach(router, tap)
    try:
        router.forward(*args, **kwargs)
    finally:
        attach(router, earlier)
    assert tap.logits is not None
    return tap.logits


class _LastTopK(TorchFunctionMode):
    """Notes the values from which a router takes its top k. They include its bias and its limit on groups."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.values: Tensor | None = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (torch.topk, Tensor.topk) and args[0].shape[-1] >= self.num_experts:
            self.values = args[0]
        return func(*args, **kwargs or {})


def _extend_weights(weights: Tensor, logits: Tensor, candidates: Tensor) -> Tensor:
    """Extend the routing `weights` (S, k) to all `candidates` (S, C).

    A router's weights are proportional to a softmax or to a sigmoid of its `logits` (S, E). The one that explains the
    given weights better is taken.
    """
    top_k = weights.shape[1]
    scores = functional.pad(torch.stack([logits.softmax(-1), logits.sigmoid()]), (0, 1))
    scores = scores.gather(2, candidates.expand(2, -1, -1))
    routed = weights.where(candidates[:, :top_k] < logits.shape[1], 0)
    scaled = scores * routed.sum(1, keepdim=True) / scores[..., :top_k].sum(2, keepdim=True).clamp(min=1e-30)
    by_softmax, by_sigmoid = scaled
    softmax_error, sigmoid_error = (scaled[..., :top_k] - routed).square().sum((1, 2))
    return torch.cat([weights, by_softmax.where(softmax_error <= sigmoid_error, by_sigmoid)[:, top_k:]], dim=1)
