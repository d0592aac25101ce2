"""`Row`: where the tokens of a batch stand once they are in one row. B is the batch's rows, and L their length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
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
    # This is in NumPy because torch would index on all its threads, and on a busy host waking those takes up to 30 ms.
    kept = np.flatnonzero(is_real.numpy())
    tokens = np.arange(round_up(len(kept)))
    source = kept[tokens % len(kept)]
    opens = opens_example.numpy().ravel()[source] | (tokens >= len(kept))
    examples, starts = opens.cumsum() - 1, tokens[opens]
    ends = np.append(starts[1:] - 1, tokens[-1])
    spans = np.stack([starts[examples], ends[examples]])
    return Row(
        batch_shape=is_real.shape,
        real_tokens=len(kept),
        source=torch.tensor(source, device=device),
        spans=torch.tensor(spans, dtype=torch.int32, device=device),
        examples=torch.tensor(examples, dtype=torch.int32, device=device),
    )
