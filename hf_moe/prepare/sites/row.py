"""`Row`: where the tokens of a batch stand once they are in one row. B is the batch's rows, and L their length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Row(NamedTuple):
    """A row of T tokens. The batch's real tokens come first, in their order, and fillers round its length up.

    Each filler is a copy of a real token and an example of its own, so nothing attends to it.
    """

    batch_shape: torch.Size
    """(B, L)."""
    real_tokens: int
    source: Tensor
    """(T,): the index of each token in the flattened batch."""
    spans: Tensor
    """(2, T) int32: for each token, the index of its example's first token, and that of its last."""
    examples: Tensor
    """(T,) int32: the number of each token's example."""

    @property
    def is_real(self) -> Tensor:
        """(T,): False for the fillers."""
        return torch.arange(len(self.source), device=self.source.device) < self.real_tokens

    def take(self, values: Tensor) -> Tensor:
        """Map values (B, L, ...) of the batch to values (1, T, ...) of the row."""
        return values.flatten(0, 1).index_select(0, self.source.to(values.device))[None]

    def put_back(self, values: Tensor, padding: int = 0) -> Tensor:
        """Map values (T, ...) of the row to values (B * L, ...) of the batch, with `padding` where it is padded."""
        real, positions = values[: self.real_tokens], self.batch_shape.numel()
        if self.real_tokens == positions:
            return real
        padded = values.new_full((positions, *values.shape[1:]), padding)
        return padded.index_copy(0, self.source[: self.real_tokens].to(values.device), real)


@dataclass
class LastRow:
    """The row of a model's latest call, or None if that call ran as a batch. The model's MoE layers share one."""

    row: Row | None = None


def lay_out(is_real: Tensor, opens_example: Tensor, round_up: Callable[[int], int], device: torch.device) -> Row:
    """Make the row for a batch. The work is done on the host, and the row's tensors are copied to `device`.

    Args:
        is_real: (B, L), False for padding.
        opens_example: (B, L), True for the first token of each example.
        round_up: Gives the row's length from the number of real tokens.
        device: Where the batch is.
    """
    # `index_select` runs on one thread. `tensor[index]` would wake them all, which takes a busy host up to 30 ms.
    kept = is_real.flatten().nonzero()[:, 0]
    tokens = torch.arange(round_up(len(kept)), device="cpu")
    source = kept.index_select(0, tokens % len(kept))
    opens = opens_example.flatten().index_select(0, source) | (tokens >= len(kept))
    examples, starts = opens.cumsum(0) - 1, opens.nonzero()[:, 0]
    ends = torch.cat([starts[1:] - 1, tokens[-1:]])
    spans = torch.stack([starts.index_select(0, examples), ends.index_select(0, examples)])
    return Row(is_real.shape, len(kept), source.to(device), spans.int().to(device), examples.int().to(device))
