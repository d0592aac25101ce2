"""Experts that are low-rank deltas on one shared, frozen MLP."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_moe.config import check_integer
from hf_moe.kernels import Plan, gather, grouped_matmul, mix_activations, scatter, sort_by_expert
from hf_moe.kernels.backend import compute_dtype
from hf_moe.layers.experts import Experts
from hf_moe.layers.feed_forward import FeedForward, FeedForwardExperts, init_like_linear

MAX_UNSORTED_RANKS = 2048
"""Up to this E * r, applying every expert's delta and masking the result is cheaper than sorting the tokens."""


class LowRankExperts(Experts):
    """Expert e is `base` with `up_b[e] @ up_a[e]` added to its up-projection, and likewise its down-projection.

    `base` is frozen, and each `b` starts at zero. The deltas may have a wider `dtype` than the base.
    """

    def __init__(self, base: FeedForward, num_experts: int, rank: int, *, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        check_integer("num_experts", num_experts, 1)
        check_integer("rank", rank, 1)
        self.base = base.requires_grad_(False)

        def stacked(*shape: int) -> nn.Parameter:
            return nn.Parameter(base.up.new_empty((num_experts, *shape), dtype=dtype))

        self.up_a, self.up_b = stacked(rank, base.hidden_size), stacked(len(base.up), rank)
        self.down_a, self.down_b = stacked(rank, base.intermediate_size), stacked(base.hidden_size, rank)
        self.reset_parameters()

    @property
    def num_experts(self) -> int:
        return self.up_a.shape[0]

    def expert_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters(recurse=False)

    def reset_parameters(self) -> None:
        for a, b in ((self.up_a, self.up_b), (self.down_a, self.down_b)):
            init_like_linear(a)
            nn.init.zeros_(b)

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        base, (num_experts, rank, _) = self.base, self.up_a.shape
        tokens = x.to(compute_dtype(x))
        weights = weights.where((index >= 0) & (index < num_experts), 0)
        if num_experts * rank <= MAX_UNSORTED_RANKS:
            owner = torch.arange(num_experts, device=x.device)[:, None].expand(-1, rank).flatten()
            deltas = partial(_masked_deltas, owner == index[..., None])
        else:
            deltas = partial(_sorted_deltas, sort_by_expert(index.reshape(-1, 1), num_experts), index.shape[1])

        # The base's two products run once a token: up before the choices part, and down after they are summed.
        shared = functional.linear(tokens, base.up, base.up_bias)
        up_deltas = deltas(tokens[:, None], self.up_a, self.up_b)
        weighted, mixed = mix_activations(shared, up_deltas, weights, base.kernel_activation, base.intermediate_size)
        y = deltas(weighted, self.down_a, self.down_b).sum(1, dtype=mixed.dtype).addmm(mixed, base.down_proj.T)
        if base.down_proj_bias is not None:
            y = y + weights.sum(1, keepdim=True) * base.down_proj_bias
        return y.to(x.dtype)

    @torch.no_grad()
    def expand(self) -> FeedForwardExperts:
        """Return full experts that compute the same function."""
        base = self.base
        sizes, bias = (self.num_experts, base.hidden_size, base.intermediate_size), base.up_bias is not None
        full = FeedForwardExperts(*sizes, activation=base.activation, gated=base.gated, bias=bias, device="meta")
        state = {name: weight.expand(self.num_experts, *weight.shape) for name, weight in base.state_dict().items()}
        state[base.up_name] = state[base.up_name] + self.up_b @ self.up_a
        state["down_proj"] = state["down_proj"] + self.down_b @ self.down_a
        full.load_state_dict({name: weight.to(base.up.dtype, copy=True) for name, weight in state.items()}, assign=True)
        return full

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, rank={self.up_a.shape[1]}"


def _masked_deltas(chosen: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Map `x` (T, 1 or k, in) to `b[e] @ a[e] @ x` (T, k, out), for the e whose ranks are `chosen` (T, k, E * r)."""
    narrow = functional.linear(x, a.flatten(0, 1).to(x.dtype)).where(chosen, 0)
    return functional.linear(narrow, b.transpose(0, 1).flatten(1).to(x.dtype))


def _sorted_deltas(plan: Plan, top_k: int, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The same, by a `plan` in which each of the T * k assignments is a token of its own."""
    rows = scatter(x.expand(-1, top_k, -1).flatten(0, 1), plan)
    for factor in (a, b):
        rows = grouped_matmul(rows, factor.to(x.dtype), plan.offsets)
    return gather(rows, plan).unflatten(0, (len(x), top_k))
