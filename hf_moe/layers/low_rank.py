"""Experts that are low-rank deltas on one shared, frozen MLP."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hf_moe.config import check_integer
from hf_moe.kernels import gather, grouped_matmul, scatter, sort_by_expert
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
        base = self.base
        # Gate and value stay apart, because elementwise kernels are slower on the halves of one tensor.
        biases = [None] * 2 if base.up_bias is None else base.up_bias.split(base.intermediate_size)
        ups = zip(base.up.split(base.intermediate_size), biases, strict=False)
        shared = [functional.linear(x, weight, bias) for weight, bias in ups]
        dtype = shared[0].dtype
        weights = weights.where((index >= 0) & (index < self.num_experts), 0).to(dtype)
        tokens, up_a, up_b = x.to(dtype), self.up_a.to(dtype), self.up_b.to(dtype).chunk(len(shared), dim=1)
        h = [
            _add_delta(half, tokens, up_a, b, expert)
            for half, b in zip(shared, up_b, strict=True)
            for expert in index.split(1, dim=1)
        ]

        # Only h is kept for backward. The activations, which are as large again, are cheap to make twice.
        tensors = (index, weights, self.down_a.to(dtype), self.down_b.to(dtype), *h)
        if torch.is_grad_enabled():
            mixed, y = checkpoint(_mix, base.nonlinearity, *tensors, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed, y = _mix(base.nonlinearity, *tensors)
        y = y.addmm(mixed, base.down_proj.T)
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


def _mix(
    nonlinearity: Callable[[Tensor], Tensor], index: Tensor, weights: Tensor, a: Tensor, b: Tensor, *h: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the choices' activations (T, I), and that of their down-projections' deltas (T, H).

    `h` is each choice's pre-activation and then, if the MLP is gated, each choice's value.
    """
    top_k = index.shape[1]
    mixed, y = None, b.new_zeros(len(index), b.shape[1])
    for j, (expert, weight) in enumerate(zip(index.split(1, dim=1), weights.split(1, dim=1), strict=True)):
        activation = nonlinearity(h[j]) * h[top_k + j] if len(h) > top_k else nonlinearity(h[j])
        y = _add_delta(y, activation, a, b, expert, weight)
        mixed = activation * weight if mixed is None else mixed.addcmul(activation, weight)
    assert mixed is not None
    return mixed, y


def _add_delta(total: Tensor, x: Tensor, a: Tensor, b: Tensor, expert: Tensor, weight: Tensor | None = None) -> Tensor:
    """Add `weight[t] * b[e] @ a[e] @ x[t]` to `total[t]`, where e is `expert[t]`. Both are (T, 1)."""
    num_experts, rank, _ = a.shape
    if num_experts * rank > MAX_UNSORTED_RANKS:
        plan = sort_by_expert(expert, num_experts)
        narrow = grouped_matmul(scatter(x, plan), a, plan.offsets)
        return total + gather(grouped_matmul(narrow, b, plan.offsets), plan, weight)
    owner = torch.arange(num_experts * rank, device=x.device) // rank
    narrow = functional.linear(x, a.flatten(0, 1)).where(owner == expert, 0)
    return total.addmm(narrow if weight is None else narrow * weight, b.transpose(0, 1).flatten(1).T)
