"""The criteria by which experts are ranked. The letters for shapes are those of calibration.py."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.surgery.pruning.calibration import LayerRecord

SCORES: dict[str, Callable[[LayerRecord], Tensor]] = {
    "reap": lambda record: record.norms / record.tokens.clamp(min=1),
    "frequency": lambda record: record.tokens,
    "contribution": lambda record: record.norms,
    "energy": lambda record: record.squared_norms,
}
"""The criteria that score each expert on its own. The lowest score is dropped first."""
DEFAULT_CRITERION = "reconstruction"
CRITERIA = (DEFAULT_CRITERION, "layerwise", *SCORES)
_CONSTANT_SUM = 0.02  # A router renormalises if the sum of a token's weights varies by less than this share.


class Ranking(NamedTuple):
    """Each MoE layer's experts, best first, by the layer's name."""

    orders: dict[str, list[int]]

    def best(self, count: int) -> dict[str, list[int]]:
        """Return the `count` best experts of each layer, in the order that they have in the model."""
        return {layer: sorted(order[:count]) for layer, order in self.orders.items()}


def check_criterion(criterion: str) -> None:
    if criterion not in CRITERIA:
        raise ValueError(f"criterion={criterion!r} is unknown. Use one of {', '.join(CRITERIA)}.")


def rank_experts(records: Mapping[str, LayerRecord], groups: int, criterion: str = DEFAULT_CRITERION) -> Ranking:
    """Rank each layer's experts, such that the best n have as many of each of the `groups` whenever n allows it."""
    layers = {name: _Dropping(record, groups) for name, record in records.items()}
    if criterion == DEFAULT_CRITERION:
        _drop_in_turns(list(layers.values()), list(records.values()))
    else:
        for name, layer in layers.items():
            _drop_alone(layer, records[name], criterion)
    return Ranking({name: layer.order() for name, layer in layers.items()})


def output_error(record: LayerRecord, kept: list[int]) -> float:
    """Return by what share of its norm a layer's output changes if only the `kept` experts stay, for the mean token."""
    is_kept = torch.zeros_like(record.tokens, dtype=torch.bool)
    is_kept[kept] = True
    return Reconstruction(record).relative_error(is_kept)


class Reconstruction:
    """Works out how a layer's output on the sampled tokens changes once they have gone to the experts that remain.

    A token takes the first k of its candidates that remain. If it runs out of them, each missing expert counts as one
    with the last candidate's weight and no output. A router that does not renormalise is taken to keep its weights.
    """

    def __init__(self, record: LayerRecord) -> None:
        self._top_k, (self._candidates, self._weights, self._gram, hidden_norms) = record.top_k, record.sample
        self._usual_square = hidden_norms.median().square().clamp(min=1e-30)
        self._hidden_square = hidden_norms.square().clamp(min=1e-2 * self._usual_square)  # An embedding may be zero.
        self._original = functional.pad(self._weights[:, : self._top_k], (0, self._weights.shape[1] - self._top_k))
        self._total = self._original.sum(1, keepdim=True)
        self._renormalises = self._total.std(correction=0) <= _CONSTANT_SUM * self._total.mean()
        self._with_original = self._times_gram(self._original)
        self._original_square = _dot(self._original, self._with_original)
        self._unseen = _unseen_energy(record)
        self._triangle = torch.ones_like(self._gram[0]).triu()

    def relative_error(self, is_kept: Tensor) -> float:
        """Return the norm of a token's change with the experts `is_kept` (E,) over that of its output, on average.

        A ratio of sums would describe only the few tokens whose outputs are huge.
        """
        ratios = self._squared_errors(is_kept) / self._original_square
        return ratios.where(self._original_square > 0, 0).sqrt().mean().item()

    def costs(self, is_kept: Tensor) -> Tensor:
        """Return, for each of the experts `is_kept` (E,), how much the error would grow if it were dropped too."""
        now, without, is_used = self._losing_one(is_kept)
        return _by_expert((without - now).where(is_used, 0), self._candidates, len(is_kept)) + self._unseen

    def damage(self, is_kept: Tensor) -> Tensor:
        """Return each token's squared error (S, 1) with the experts `is_kept`, relative to its hidden state."""
        return self._squared_errors(is_kept) / self._hidden_square

    def joint_costs(self, is_kept: Tensor, elsewhere: Tensor) -> Tensor:
        """Return, for each of the experts `is_kept` (E,), how much the squared damage would grow if it were dropped.

        `elsewhere` is the damage that each token has taken in the other layers.
        """
        now, without, is_used = self._losing_one(is_kept)
        elsewhere = elsewhere.to(now.device).repeat(len(now) // len(elsewhere), 1)
        now, without = (elsewhere + errors / self._hidden_square for errors in (now, without))
        growth = (without.square() - now.square()).where(is_used, 0)
        # What the sample has missed is priced as if it fell on tokens of the usual norm and damage.
        price = 2 * without.where(is_used, 0).sum() / is_used.sum().clamp(min=1) / self._usual_square
        return _by_expert(growth, self._candidates, len(is_kept)) + price * self._unseen

    def _losing_one(self, is_kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the squared errors now (S, 1), those without each candidate (S, C), and which ones are used (S, C)."""
        # Whichever of its experts a token loses, the same one steps in. So it gets k + 1, and then each is taken away.
        own = self._weights
        weights, weight_sum = self._route(is_kept, self._top_k + 1)
        with_weights = self._times_gram(weights)
        square = _dot(weights, with_weights) - 2 * own * with_weights + own.square() * self._gram.diagonal(0, 1, 2)
        product = _dot(weights, self._with_original) - own * self._with_original
        without = self._distance(self._scale(weight_sum - own), square, product)
        return self._squared_errors(is_kept), without, self._route(is_kept, self._top_k)[0] != 0

    def _squared_errors(self, is_kept: Tensor) -> Tensor:
        """Return each token's squared error (S, 1) with the experts `is_kept`."""
        weights, weight_sum = self._route(is_kept, self._top_k)
        square, product = _dot(weights, self._times_gram(weights)), _dot(weights, self._with_original)
        return self._distance(self._scale(weight_sum), square, product)

    def _route(self, is_kept: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the weights (S, C) of each token's first `count` candidates that remain, and their sum (S, 1)."""
        remains = functional.pad(is_kept, (0, 1), value=True)[self._candidates]
        places = remains.float() @ self._triangle  # A GPU is slow at `cumsum` along so short an axis.
        weights = self._weights.where(remains & (places <= count), 0)
        missing = (count - places[:, -1:]).clamp(min=0)
        return weights, weights.sum(1, keepdim=True) + missing * self._weights[:, -1:]

    def _scale(self, weight_sum: Tensor) -> Tensor:
        return (self._total / weight_sum.clamp(min=1e-6 * self._total + 1e-30)).where(self._renormalises, 1)

    def _distance(self, scale: Tensor, square: Tensor, product: Tensor) -> Tensor:
        """Return |scale * y - original|², given the `square` of y and its `product` with the original output."""
        return (scale.square() * square - 2 * scale * product + self._original_square).clamp(min=0)

    def _times_gram(self, weights: Tensor) -> Tensor:
        return (weights[:, None] @ self._gram)[:, 0]


class _Dropping:
    """The experts that one layer has lost so far. Each is the cheapest among those of the largest groups."""

    def __init__(self, record: LayerRecord, groups: int) -> None:
        self._record, self._groups = record, groups
        self.is_kept = torch.ones_like(record.tokens, dtype=torch.bool)
        self._dropped: list[Tensor] = []

    @property
    def has_spare_experts(self) -> bool:
        """Whether more experts remain than a token uses."""
        return len(self.is_kept) - len(self._dropped) > self._record.top_k

    def drop(self, costs: Tensor) -> None:
        """Drop one more expert, going by these `costs` (E,)."""
        by_group = self.is_kept.view(self._groups, -1)
        sizes = by_group.sum(1, keepdim=True)
        may_go = (by_group & (sizes == sizes.max())).flatten()
        self._dropped.append(expert := costs.nan_to_num().where(may_go, torch.inf).argmin(0, keepdim=True))
        self.is_kept = self.is_kept.index_fill(0, expert, False)

    def order(self) -> list[int]:
        """Return all experts, the last to go first. The k that can never go are ordered by their contributions."""
        while len(self._dropped) < len(self.is_kept):
            self.drop(self._record.norms)
        return torch.cat(self._dropped).flip(0).tolist()


def _drop_alone(layer: _Dropping, record: LayerRecord, criterion: str) -> None:
    """Drop the spare experts of one `layer`, whatever the others lose."""
    costs = Reconstruction(record).costs if criterion == "layerwise" else lambda _: SCORES[criterion](record)
    while layer.has_spare_experts:
        layer.drop(costs(layer.is_kept))


def _drop_in_turns(layers: list[_Dropping], records: list[LayerRecord]) -> None:
    """Drop one expert of each layer in turn, the one that adds least to the sum of the tokens' squared damage.

    A token's damage is the sum over the layers of its squared error, relative to its hidden state. So a token that has
    lost much in other layers is spared in this one.
    """
    reconstructions = [Reconstruction(record) for record in records]
    # A layer that runs several times in a pass has a row of the sample for each time and token.
    tokens = math.gcd(*(len(record.sample.weights) for record in records))
    damage = records[0].norms.new_zeros(len(layers), tokens, 1)
    while any(layer.has_spare_experts for layer in layers):
        for number, (layer, reconstruction) in enumerate(zip(layers, reconstructions, strict=True)):
            if layer.has_spare_experts:
                damage[number] = 0
                layer.drop(reconstruction.joint_costs(layer.is_kept, elsewhere=damage.sum(0)))
                damage[number] = reconstruction.damage(layer.is_kept).view(-1, tokens, 1).sum(0)


def _unseen_energy(record: LayerRecord) -> Tensor:
    """Return by how much the sample falls short of each expert's squared contributions (E,), going by all tokens.

    A few experts give huge outputs for rare tokens, such as a row's first, and the model collapses without them. A
    sample may hold none of those tokens.
    """
    (candidates, weights, gram, _), top_k, num_experts = record.sample, record.top_k, len(record.tokens)
    chosen, energies = candidates[:, :top_k], (weights.square() * gram.diagonal(0, 1, 2))[:, :top_k]
    share = (chosen < num_experts).sum() / record.tokens.sum().clamp(min=1)
    shortfall = (share * record.squared_norms - _by_expert(energies, chosen, num_experts)).clamp(min=0)
    return shortfall.where(share < 1, 0)


def _by_expert(values: Tensor, experts: Tensor, num_experts: int) -> Tensor:
    """Add up `values` by their `experts`, and leave out those that reached none."""
    return values.new_zeros(num_experts + 1).index_add_(0, experts.flatten(), values.flatten())[:-1]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
