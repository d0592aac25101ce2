"""`MoEConfig`: what an MoE looks like and how it is trained, checked when it is made."""

import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
MAX_EXPERTS = 1024
MAX_RANK = 4096

CHOICES: dict[str, tuple[str | None, ...]] = {
    "router": ("topk", "noisy", "switch", "gshard", "sigmoid"),
    "second_expert": ("sample", "random", "best"),
    "drop_order": (None, "tokens", "choices"),
    "balance": ("loss", "pooled", "global", "bias", "none"),
    "init": ("copy", "drop", "random"),
}


@dataclass(frozen=True)
class MoEConfig:
    """The settings of an MoE. The defaults turn an MLP into eight copies that start at the dense function.

    Attributes:
        num_experts: Experts in each converted layer.
        top_k: Experts that each token uses.
        layers: Indexes of the layers to convert; None converts all.
        router: "topk", "noisy", "switch", "gshard" or "sigmoid".
        normalize_top_k: Make each token's weights sum to one. Otherwise they are the router's raw scores.
        capacity_factor: Let an expert take this many times its even share and drop the rest; None drops nothing.
        balance: Even the load by a "loss" for each layer, by one "pooled" over layers, by one over the "global"
            batch, by a loss-free "bias", or by "none".
        load_balancing_coef: Weight of the balance loss.
        z_loss_coef: Weight of the z-loss, which keeps the router's logits small.
        init: Experts start as a "copy" of the MLP. "drop" redraws part of each copy and "random" all of it; both
            change the model's function.
        granularity: Cut each copy into this many narrow experts, which `num_experts` and `top_k` then count.
        shared_fraction: The part of the MLP's width that becomes an expert which every token uses.
        expert_rank: Make the experts deltas of this rank on one shared, frozen MLP.
        seed: Seeds the routers and whatever else conversion draws.
        jitter: Half the width of the router's uniform training noise.
        router_bias: Give the router's logits a trained bias.
        second_expert: How "gshard" picks its second expert: "sample", "random" or "best".
        eval_capacity_factor: `capacity_factor` outside training; None keeps it the same.
        drop_order: A full expert keeps the earliest "tokens", or first "choices" before second ones. None means
            "choices" for "gshard" and "tokens" otherwise.
        bias_update_rate: How far `balance="bias"` moves an expert's bias at each optimiser step.
        drop_fraction: The part of each expert's neurons that `init="drop"` redraws.
        freeze_dense: Train only the routers and experts. None means True with `expert_rank`, and False otherwise.
    """

    num_experts: int = 8
    top_k: int = 2
    layers: Sequence[int] | None = None
    router: str = "topk"
    normalize_top_k: bool = True
    capacity_factor: float | None = None
    balance: str = "loss"
    load_balancing_coef: float = 0.01
    z_loss_coef: float = 0.001
    init: str = "copy"
    granularity: int = 1
    shared_fraction: float = 0.0
    expert_rank: int | None = None
    seed: int = 0
    jitter: float = 0.0
    router_bias: bool = False
    second_expert: str = "sample"
    eval_capacity_factor: float | None = None
    drop_order: str | None = None
    bias_update_rate: float = 0.001
    drop_fraction: float = 0.5
    freeze_dense: bool | None = None

    def __post_init__(self) -> None:
        self._check_each()
        self._check_together()
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(self.layers))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the format's version as plain JSON values."""
        layers = None if self.layers is None else list(self.layers)
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self), "layers": layers}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "MoEConfig":
        """Read what `to_dict` wrote, in this release or an earlier one. Missing fields take their defaults."""
        if not isinstance(values, Mapping):
            raise ValueError(f"An MoE config maps field names to values, as in {{'num_experts': 8}}; got {values!r}.")
        values = dict(values)
        version = values.pop("format_version", FORMAT_VERSION)
        check_integer("format_version", version, 1)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This MoE config has format_version={version}, but this release of hf_moe reads up to "
                f"{FORMAT_VERSION}. Upgrade hf_moe."
            )
        names = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in names:
                raise ValueError(f"MoEConfig has no field {name!r}. {_suggest(name, names)}")
        return cls(**values)

    def _check_each(self) -> None:
        check_integer("num_experts", self.num_experts, 1, MAX_EXPERTS)
        check_integer("top_k", self.top_k, 1)
        check_integer("granularity", self.granularity, 1)
        check_integer("seed", self.seed, 0, 2**63 - 1)
        if self.expert_rank is not None:
            check_integer("expert_rank", self.expert_rank, 1, MAX_RANK)
        for name in CHOICES:
            check_choice(name, getattr(self, name))
        for name in ("normalize_top_k", "router_bias"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name}={getattr(self, name)!r} must be True or False.")
        if not isinstance(self.freeze_dense, bool | None):
            raise ValueError(f"freeze_dense={self.freeze_dense!r} must be True, False or None.")
        for name in ("load_balancing_coef", "z_loss_coef"):
            check_number(name, getattr(self, name))
        for name in ("shared_fraction", "jitter"):
            check_number(name, getattr(self, name), below=1)
        check_number("bias_update_rate", self.bias_update_rate, positive=True)
        check_number("drop_fraction", self.drop_fraction, positive=True, below=1)
        for name in ("capacity_factor", "eval_capacity_factor"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), positive=True)
        if self.layers is not None:
            if not isinstance(self.layers, list | tuple | range) or not self.layers:
                raise ValueError(f"layers={self.layers!r} must list layer indexes, as in [1, 3], or be None for all.")
            for place, layer in enumerate(self.layers):
                check_integer(f"layers[{place}]", layer, 0)
            if len(set(self.layers)) < len(self.layers):
                raise ValueError(f"layers={self.layers!r} names a layer twice. List each once.")

    def _check_together(self) -> None:
        check_top_k(self.top_k, self.num_experts)
        fixed = {"switch": 1, "gshard": 2}.get(self.router, self.top_k)
        if self.top_k != fixed:
            raise ValueError(f"router={self.router!r} is top-{fixed}, but top_k={self.top_k}. Set top_k={fixed}.")
        if self.num_experts % self.granularity or self.top_k % self.granularity:
            raise ValueError(
                f"num_experts={self.num_experts} and top_k={self.top_k} must be multiples of "
                f"granularity={self.granularity}, as they count the narrow experts. For the same size and cost, use "
                f"num_experts={self.num_experts * self.granularity} and top_k={self.top_k * self.granularity}."
            )
        if self.balance == "bias" and self.router in ("noisy", "gshard"):
            raise ValueError(
                f"balance='bias' cannot steer router={self.router!r}, which chooses at random. "
                "Use router='sigmoid' or 'topk', or balance='loss'."
            )
        if self.expert_rank is not None:
            for name in ("granularity", "shared_fraction", "init"):
                if self._is_set(name):
                    raise ValueError(
                        f"{name}={getattr(self, name)!r} does not go with expert_rank={self.expert_rank}, whose "
                        "experts share one whole, unchanged MLP. Leave one of the two out."
                    )
        has_capacity = self.capacity_factor is not None or self.eval_capacity_factor is not None
        for name, applies, needs in (
            ("second_expert", self.router == "gshard", "router='gshard'"),
            ("drop_order", has_capacity, "a capacity_factor"),
            ("bias_update_rate", self.balance == "bias", "balance='bias'"),
            ("drop_fraction", self.init == "drop", "init='drop'"),
        ):
            if self._is_set(name) and not applies:
                raise ValueError(f"{name}={getattr(self, name)!r} has no effect without {needs}. Set both or neither.")

    def _is_set(self, name: str) -> bool:
        return getattr(self, name) != getattr(MoEConfig, name)


def check_integer(name: str, value: object, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name}={value!r} must be an integer {limits}.")


def check_number(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> None:
    in_range = isinstance(value, int | float) and (value > 0 if positive else value >= 0) and value < below
    if isinstance(value, bool) or not in_range:
        limits = ("above 0" if positive else "of at least 0") + ("" if below == math.inf else f" and below {below}")
        raise ValueError(f"{name}={value!r} must be a finite number {limits}.")


def check_choice(name: str, value: object) -> None:
    if value not in CHOICES[name]:
        raise ValueError(f"{name}={value!r} is unknown. {_suggest(value, [c for c in CHOICES[name] if c])}")


def check_top_k(top_k: int, num_experts: int) -> None:
    if top_k > num_experts:
        raise ValueError(f"top_k={top_k} exceeds num_experts={num_experts}. Lower top_k or add experts.")


def _suggest(wrong: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(wrong).lower(), known, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Use one of: {', '.join(known)}."
