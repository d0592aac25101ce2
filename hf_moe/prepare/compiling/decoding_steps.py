"""The steps that `generate` takes after the prompt, each as one launch of a CUDA graph."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from hf_moe.compat.compiler import flatten, unflatten
from hf_moe.compat.models import attention_implementation
from hf_moe.compat.trainer import replaced
from hf_moe.kernels.ops.copies import Copier
from hf_moe.prepare.compiling.decoding_attention import (
    attending_by_groups,
    with_additive_masks,
    without_cudnn_attention,
)
from hf_moe.prepare.compiling.decoding_cache import GrowingCache
from hf_moe.prepare.compiling.decoding_modules import fused_forwards
from hf_moe.prepare.compiling.graphs import capture, layout, side_stream, slots_like, watch_for_waits
from hf_moe.prepare.memory import free_bytes
from hf_moe.prepare.replay.follower import follower_of
from hf_moe.prepare.unpadding import unpadding_obstacle

MOST_KEPT_SHARE = 0.25
"""A cache that is larger than this share of the free memory is freed before training, at the price of a new capture."""


class Steps:
    """Takes the steps after the prompt. For each capacity of the cache, one is rehearsed and the next is captured.

    Attributes:
        cache: The cache of the latest call of `generate`, unless it has been freed.
        graphs: By the cache's capacity, whether routing is recorded, and the inputs' layout. None stands for a step
            that has been rehearsed, and has no graph at present.
        has_plain_attention: Whether the model computes a row alike in any batch, with Transformers' default attention.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.cache: Any = None
        self.graphs: dict[tuple, _StepGraph | None] = {}
        self.has_plain_attention = unpadding_obstacle(model) is None
        self._device, self._forwards = model.device, fused_forwards(model)
        self._cached_tokens = self._budget = 0
        self._can_be_captured = model.device.type == "cuda"
        self._may_be_in_the_way = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model makes its own.

    def start(self, like: DynamicCache, prompt_length: int, budget: int) -> GrowingCache:
        """Return an empty cache `like` the given one, for a call of `generate` that ends at `budget` tokens."""
        if self.cache is None:
            self.cache = GrowingCache(like)
        self._budget, self._may_be_in_the_way = budget, True
        self._make_room_after(prompt_length)
        self.cache.reset()
        return self.cache

    def take(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
        """Return the model's output for one more token."""
        output = self._take_by_graph(model, inputs) if self._can_be_captured else self._step(model, inputs)
        self._make_room_after(self._cached_tokens + 1)
        return output

    def make_way_for_training(self) -> None:
        """Free the cache and the graphs, if the card is short of memory."""
        if self._may_be_in_the_way and self._is_short_of_memory():
            self.cache, self.graphs = None, dict.fromkeys(self.graphs)
        self._may_be_in_the_way = False

    def _is_short_of_memory(self) -> bool:
        return self._device.type == "cuda" and self.cache.nbytes > MOST_KEPT_SHARE * free_bytes(self._device)

    def _make_room_after(self, cached_tokens: int) -> None:
        """Grow the cache ahead of the next step, since `generate` sizes that step's mask by it."""
        self._cached_tokens, allocated = cached_tokens, self.cache.allocated
        self.cache.make_room(cached_tokens + 1, self._budget)
        if self.cache.allocated != allocated:
            self.graphs = dict.fromkeys(self.graphs)

    def _step(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
        config = model.config.get_text_config()
        with ExitStack() as stack:
            stack.enter_context(without_cudnn_attention())
            for module, forward in self._forwards.items():
                stack.enter_context(replaced(module, "forward", forward))
            if self.has_plain_attention and attention_implementation(config) == "sdpa":
                stack.enter_context(attending_by_groups(config))
                inputs = with_additive_masks(inputs, model.dtype)
            return model(**inputs)

    def _take_by_graph(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
        values, structure = flatten(inputs)
        # A step's ids are a slice of all so far, so their strides would differ from one step to the next.
        values = [v.clone(memory_format=torch.contiguous_format) if isinstance(v, Tensor) else v for v in values]
        layouts = [layout(value) for value in values if value is not self.cache]
        key = self.cache.capacity, follower_of(model) is None, tuple(inputs), *layouts
        if key not in self.graphs:
            self.graphs[key] = None
            return self._rehearse(model, inputs)
        graph = self.graphs[key] = self.graphs[key] or _StepGraph(model, partial(self._step, model), values, structure)
        output = graph(values)
        if (follower := follower_of(model)) is not None:
            follower.deliver(graph.routing[0].clone())
        return output

    def _rehearse(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
        with side_stream(model.device), watch_for_waits() as waits:
            output = self._step(model, inputs)
        if waits:
            self._can_be_captured = False
            warnings.warn(
                f"generate runs without a CUDA graph: the model waits for the GPU at {waits[0]}.", stacklevel=1
            )
        return output


class _StepGraph:
    """The CUDA graph of one `step`, whose inputs are flattened into `values` with this `structure`.

    Attributes:
        routing: If routing was recorded at the capture, the one segment into which each launch writes its choices.
    """

    _output: Any

    def __init__(self, model: PreTrainedModel, step: Callable[..., Any], values: list[Any], structure: Any) -> None:
        self._slots = slots_like([value for value in values if isinstance(value, Tensor)])
        self._copy, slots = Copier(self._slots), iter(self._slots)
        fixed = unflatten([next(slots) if isinstance(value, Tensor) else value for value in values], structure)
        follower = follower_of(model)
        recording: Any = nullcontext([]) if follower is None else follower.capturing()
        with recording as self.routing:
            self._graph = capture(lambda: setattr(self, "_output", step(fixed)), model.device)

    def __call__(self, values: list[Any]) -> Any:
        self._copy(self._slots, [value for value in values if isinstance(value, Tensor)])
        self._graph.replay()
        output = copy(self._output)
        output.logits = output.logits.clone()
        return output
