"""The named values that the kernels and their reference implementations take and return."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hf_moe.kernels.formats import QuantizedWeight

StackedWeight = Tensor | QuantizedWeight
Refetch = Callable[[], StackedWeight]


class Adapter(NamedTuple):
    """LoRA: expert e's weight gains `scale * b[e] @ a[e]`. The factors may have any strides and floating dtype."""

    a: Tensor
    """(E, rank, in)"""
    b: Tensor
    """(E, out, rank)"""
    scale: float = 1.0


class Projection(NamedTuple):
    """One linear map for each expert."""

    weight: StackedWeight
    """(E, out, in), read in place if it or its transpose is contiguous. Adapted experts may share a (1, out, in)."""
    bias: Tensor | None = None
    """(E, out)"""
    adapter: Adapter | None = None
    refetch: Refetch | None = None
    """If this is given, the frozen `weight` is only lent for the call. Autograd does not keep it, and the backward pass
    calls `refetch` for the same values. Code under torch.compile cannot borrow a weight."""

    @property
    def num_experts(self) -> int:
        return (self.weight if self.adapter is None else self.adapter.a).shape[0]

    @property
    def format(self) -> str | None:
        """The name of the weight's format, or None if it is not quantized."""
        return self.weight.format if isinstance(self.weight, QuantizedWeight) else None

    @property
    def lora_scale(self) -> float:
        return 0.0 if self.adapter is None else float(self.adapter.scale)


class Plan(NamedTuple):
    """The R = T * k assignments, sorted by expert and then by token. Skipped ones come last. All tensors are int32."""

    offsets: Tensor
    """(E + 1,): expert e owns the rows from `offsets[e]` up to `offsets[e + 1]`."""
    order: Tensor
    """(R,): the assignment `t * k + j` that each row holds."""
    rows: Tensor
    """(T, k): the row of each assignment, or -1 where it is skipped."""


class RouterTotals(NamedTuple):
    """Names the parts of a (..., 2E + 3) tensor of sums over a router's real tokens."""

    flat: Tensor

    @property
    def counts(self) -> Tensor:
        """(..., E): how many tokens chose each expert."""
        return self.flat[..., : self.flat.shape[-1] // 2 - 1]

    @property
    def probabilities(self) -> Tensor:
        """(..., E): the sum of each expert's softmax probability. It is differentiable."""
        return self.flat[..., self.flat.shape[-1] // 2 - 1 : -3]

    @property
    def z(self) -> Tensor:
        """The sum of the squared logsumexp of the logits. It is differentiable."""
        return self.flat[..., -3]

    @property
    def entropy(self) -> Tensor:
        """The sum of the softmax's entropy, in nats."""
        return self.flat[..., -2]

    @property
    def tokens(self) -> Tensor:
        """How many real tokens there were."""
        return self.flat[..., -1]
