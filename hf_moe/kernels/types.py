"""What the kernels and their PyTorch twins hand around."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

Activation = str | Callable[[Tensor], Tensor]


class Plan(NamedTuple):
    """The R = T * k assignments, sorted by expert and then by token. Skipped ones come last. All int32."""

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
        """(..., E): the softmax probabilities. Differentiable."""
        return self.flat[..., self.flat.shape[-1] // 2 - 1 : -3]

    @property
    def z(self) -> Tensor:
        """The squared logsumexp of the logits. Differentiable."""
        return self.flat[..., -3]

    @property
    def entropy(self) -> Tensor:
        """The entropy of the softmax, in nats."""
        return self.flat[..., -2]

    @property
    def tokens(self) -> Tensor:
        """How many real tokens there were."""
        return self.flat[..., -1]
