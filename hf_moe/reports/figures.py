"""The plain figures that pages and cards are made from. L counts the MoE layers, E the experts, S the sources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

LogHistory = Sequence[Mapping[str, Any]]  # As in Trainer's state: one entry a log, each with its "step".


@dataclass(frozen=True)
class Sizes:
    """How large a mixture of experts is. `active` counts the parameters that one token uses."""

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
    counts: np.ndarray  # (L, E): assignments
    sample: list[str]  # Its first text, cut at the tokens' borders.
    sample_experts: np.ndarray  # (L, len(sample)): each piece's first choice, or E if that was dropped


@dataclass(frozen=True)
class Routing:
    """Where a model sent some texts."""

    sources: list[Source]
    typical_tokens: list[list[list[str]]]  # By layer and expert, most typical first.

    @property
    def counts(self) -> np.ndarray:
        """(S, L, E): assignments."""
        return np.stack([source.counts for source in self.sources])


def shares(counts: np.ndarray) -> np.ndarray:
    """Counts over the last axis as fractions of their sum; zeros where there are none."""
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1e-30)


def specialisation(counts: np.ndarray) -> np.ndarray:
    """(S, L, E) -> (L,): 0 where all sources use the experts alike, 1 where no two sources share an expert.

    It is the total variation distance between two sources' shares, averaged over the pairs.
    """
    share, sources = shares(counts), len(counts)
    distances = np.sum([np.abs(share - one).sum((0, 2)) / 2 for one in share], axis=0)
    return distances / max(sources * (sources - 1), 1)


def curve(history: LogHistory, key: str) -> dict[int, float]:
    """One logged quantity by step. Of two entries for a step, the later counts."""
    return {entry["step"]: entry[key] for entry in history if entry.get(key) is not None}


def held_out_losses(history: LogHistory) -> dict[str, dict[int, float]]:
    """The loss curve of each evaluation set, by a name for people."""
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
    return math.exp(loss) if loss < 700 else math.inf


def short_count(count: float) -> str:
    """134515008 -> "135M"."""
    rounded = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"
