"""Running each of a batch's prompts once, however many rows continue it, as the rollouts of one group do."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hf_moe.prepare.compiling.decoding_cache import GrowingCache
from hf_moe.prepare.replay.follower import RoutingFollower

Prefill = Callable[[Tensor, dict[str, Any]], Any]
"""Runs the model on the prompts' ids and its other inputs, and returns its output."""


def prefill_distinct(prefill: Prefill, ids: Tensor, inputs: dict[str, Any], follower: RoutingFollower | None) -> Any:
    """Return `prefill(ids, inputs)`, and fill the `GrowingCache` among the inputs, from the distinct rows alone."""
    if not all(_is_plain(value, ids) for value in inputs.values()):
        return prefill(ids, inputs)
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    firsts, origins = _distinct_rows(torch.cat([ids, *(value.to(ids) for value in tensors.values())], 1))
    if len(firsts) == len(ids):
        return prefill(ids, inputs)

    ((key, cache),) = [(name, value) for name, value in inputs.items() if isinstance(value, GrowingCache)]
    short_cache = cache.for_prompts()
    distinct = {name: value[firsts.to(value.device)] for name, value in tensors.items()}
    recording: Any = nullcontext([]) if follower is None else follower.capturing()
    with recording as segments:
        output = prefill(ids[firsts.to(ids.device)], inputs | distinct | {key: short_cache})
    origins = origins.to(output.logits.device)
    cache.take_rows(short_cache, origins)
    for name, value in list(output.items()):
        output[name] = cache if value is short_cache else value[origins] if name == "logits" else value
    if follower is not None:
        follower.deliver(segments[0]._replace(experts=segments[0].experts[origins]))
    return output


def _is_plain(value: object, ids: Tensor) -> bool:
    """Return whether an input is the same for all rows, or an integer for each token. A picture is neither."""
    if isinstance(value, Tensor):
        return value.shape == ids.shape and not value.is_floating_point()
    return isinstance(value, int | float | str | GrowingCache | None) or (isinstance(value, dict) and not value)


def _distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each distinct row's first occurrence, and for each row which of those it equals."""
    numbers: dict[tuple[int, ...], int] = {}
    origins = [numbers.setdefault(tuple(row), len(numbers)) for row in rows.tolist()]
    return torch.tensor([origins.index(number) for number in range(len(numbers))]), torch.tensor(origins)
