"""TRL's micro-batches of rollouts: which of them share a pass, and the batch of that pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from hf_moe.compat.grpo import TEXT_KEYS
from hf_moe.prepare.replay.grpo import ROUTES


class MicroBatch(NamedTuple):
    """TRL's `inputs` for one micro-batch, and the number of their real tokens."""

    inputs: dict[str, Any]
    tokens: int

    @classmethod
    def of(cls, inputs: dict[str, Any]) -> "MicroBatch":
        return cls(inputs, int(inputs["prompt_mask"].sum() + inputs["completion_mask"].sum()))

    def can_join(self, other: "MicroBatch") -> bool:
        """Return whether both are plain text, with prompts of one width. More padding would move the positions."""
        is_text = {*self.inputs, *other.inputs} <= {*TEXT_KEYS, ROUTES}
        return is_text and self.inputs["prompt_ids"].shape[1] == other.inputs["prompt_ids"].shape[1]


def into_passes(micro_batches: Sequence[MicroBatch], most_tokens: int) -> list[list[MicroBatch]]:
    """Fill passes of at most `most_tokens` in order. A micro-batch is never split."""
    passes = [[micro_batches[0]]]
    for batch in micro_batches[1:]:
        if batch.can_join(passes[-1][0]) and count_tokens(passes[-1]) + batch.tokens <= most_tokens:
            passes[-1].append(batch)
        else:
            passes.append([batch])
    return passes


def count_tokens(micro_batches: Sequence[MicroBatch]) -> int:
    return sum(batch.tokens for batch in micro_batches)


def join(micro_batches: Sequence[MicroBatch]) -> dict[str, Any]:
    """Return the prompts, completions and routes of all `micro_batches`, with shorter completions padded."""
    each = [batch.inputs for batch in micro_batches]
    joined: dict[str, Any] = {}
    for key in ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"):
        width = max(inputs[key].shape[1] for inputs in each)
        joined[key] = torch.cat([functional.pad(inputs[key], (0, width - inputs[key].shape[1])) for inputs in each])
    if ROUTES in each[0]:
        joined[ROUTES] = [route for inputs in each for route in inputs[ROUTES]]
    return joined
