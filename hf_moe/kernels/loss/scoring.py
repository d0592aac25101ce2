"""`Scoring`: the steps between a head and its softmax that the loss's kernel can take itself."""

from typing import NamedTuple


class Scoring(NamedTuple):
    """How a logit x becomes the score that the softmax takes: `scale * x`, or else `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None
