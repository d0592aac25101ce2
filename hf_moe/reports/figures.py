"""The plain figures that pages and cards are made from. L counts the MoE layers, E the experts, S the sources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

LogHistory = Sequence[Mapping[str, Any]]  # As in Trainer's state: one entry a log, each with its "step".


class ParameterCounts(NamedTuple):
    """The number of a model's parameters, and of those that one token uses."""

    total: int
    active: int


@dataclass(frozen=True)
class Sizes:
    """The size of an MoE. `layers` are the indices of its MoE layers, and `active` counts what one token uses."""

    layers: list[int]
    num_experts: int
    top_k: int
    total: int
    active: int


@dataclass(frozen=True)
class Source:
    """A file, a data set or one text, and where its tokens went."""

    name: str
    tokens: int
    counts: np.ndarray  # (L, E): how many of its tokens each expert got
    sample: list[str]  # the beginning of its text, in one piece for each token
    sample_experts: np.ndarray  # (L, len(sample)): each piece's first choice, or E if that was dropped


@dataclass(frozen=True)
class Routing:
    """The experts that a model chose for the texts of several sources."""

    sources: list[Source]
    typical_tokens: list[list[list[str]]]  # By layer and expert, most typical first.
    windows: list[list[int]]  # The token ids of each pass, with which another model can be given the same text.
    choices: np.ndarray  # (L, all their tokens, k): each token's experts, best first, with E for one that was dropped

    @property
    def counts(self) -> np.ndarray:
        """Return how many tokens of each source each expert got, as (S, L, E)."""
        return np.stack([source.counts for source in self.sources])


@dataclass(frozen=True)
class PrunedSize:
    """A size to which the model can be pruned, and what that does to each layer."""

    experts: int
    parameters: int
    output_errors: list[float]  # By layer: the change in a token's routed output over that output, in norm, on average.


@dataclass(frozen=True)
class PruningAdvice:
    """What the experts contribute, and the cost of dropping some. Where figures are missing, `obstacle` says why."""

    contributions: np.ndarray | None  # (L, E): each expert's share of the norms of its layer's weighted outputs
    sizes: list[PrunedSize]
    obstacle: str | None = None

    @property
    def ranking(self) -> np.ndarray | None:
        """Each layer's experts (L, E), from the one that contributes most."""
        return None if self.contributions is None else np.argsort(-self.contributions, kind="stable")


@dataclass(frozen=True)
class BaseComparison:
    """How a tuned model's routing differs from its base's on the same tokens. Each figure is (L,), from 0 to 1."""

    rerouted: np.ndarray  # the share of the assignments that the base did not make
    load_shift: np.ndarray  # the total variation distance between the two models' loads


def shares(counts: np.ndarray) -> np.ndarray:
    """Return `counts` as fractions of their sum over the last axis, or zeros where that sum is zero."""
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1e-30)


def specialisation(counts: np.ndarray) -> np.ndarray:
    """Score each layer (L,) from `counts` (S, L, E): 0 if all sources use its experts alike, 1 if no two share one.

    The score is the total variation distance between two sources' shares, averaged over the pairs.
    """
    share, sources = shares(counts), len(counts)
    distances = np.sum([np.abs(share - one).sum((0, 2)) / 2 for one in share], axis=0)
    return distances / max(sources * (sources - 1), 1)


def curve(history: LogHistory, key: str) -> dict[int, float]:
    """Return one logged quantity by step. Of two entries for a step, the later counts."""
    return {entry["step"]: entry[key] for entry in history if entry.get(key) is not None}


def held_out_losses(history: LogHistory) -> dict[str, dict[int, float]]:
    """Return the loss curve of each evaluation set, under the name that a legend shows."""
    curves = {}
    for entry in history:
        # Trainer logs a runtime for each set, which tells `eval_code_loss` from `eval_router_z_loss`.
        for prefix in (key.removesuffix("_runtime") for key in entry if key.endswith("_runtime")):
            if prefix.startswith("eval") and f"{prefix}_loss" in entry:
                curves[f"held-out {prefix[5:]}".strip()] = f"{prefix}_loss"
    return {
        name: curve(history, key) for name, key in (curves or {"held-out": "eval_loss"}).items() if curve(history, key)
    }


def perplexity(loss: float) -> float:
    """Return the exponential of `loss`, or infinity where that would overflow."""
    return math.exp(loss) if loss < 700 else math.inf


def short_count(count: float) -> str:
    """Write a count in three digits and a unit, so that 134515008 becomes "135M"."""
    rounded = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"
