"""A cache of keys and values that CUDA graphs can write to, and whose size follows the tokens that are generated."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache, StaticLayer, cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from hf_moe.compat.decoding import copy_token_count
from hf_moe.prepare.rounding import round_up

LEAST_CAPACITY = 256
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_FIXED_LAYERS = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", LinearAttentionLayer))
"""These hold a state of one size, or nothing. Transformers 5.17 has the first kind for both."""


def can_replace(cache: Any) -> bool:
    """Return whether a `GrowingCache` can stand in for `cache`, which `generate` has made."""
    kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else set()
    return bool(kinds & {*_ATTENTION_LAYERS}) and kinds <= {*_ATTENTION_LAYERS, *_FIXED_LAYERS}


def cache_capacity(tokens: int) -> int:
    """Return the positions that are allocated for a row whose prompt and budget together have so many tokens."""
    return max(LEAST_CAPACITY, round_up(tokens, LEAST_CAPACITY // 4))


class GrowingCache(Cache):
    """A static cache whose capacity doubles when it is full. Attention reads only as far as the present capacity.

    Its memory is kept from call to call, so a call that needs less uses the start of it, at the same addresses.

    Args:
        like: The empty cache that it stands in for.

    Attributes:
        capacity: The number of tokens for which it has room now.
        allocated: The greatest capacity so far. The addresses change whenever this does.
    """

    def __init__(self, like: DynamicCache) -> None:
        self._like = like
        super().__init__(layers=self._new_layers(partial(_GrowingLayer, 0)))
        self.capacity = self.allocated = 0

    @property
    def nbytes(self) -> int:
        """The memory of its keys, values and recurrent states."""
        return sum(map(_bytes_of, self.layers))

    def make_room(self, tokens: int, budget: int) -> None:
        """Give it a capacity that holds so many `tokens`, keeping what is cached. The call ends at `budget` tokens."""
        doubled, enough = max(LEAST_CAPACITY, 1 << (tokens - 1).bit_length()), cache_capacity(max(tokens, budget))
        # Each capacity costs a CUDA graph, so a power of two is passed over if the last one is less than twice that.
        allocated = max(self.allocated, enough if enough < 2 * doubled else doubled)
        capacity = allocated if allocated < 2 * doubled else doubled
        if (capacity, allocated) != (self.capacity, self.allocated):
            self.capacity, self.allocated = capacity, allocated
            for layer in self.layers:
                if isinstance(layer, _GrowingLayer):
                    layer.resize(capacity, allocated)

    def for_prompts(self) -> Cache:
        """Return an empty cache for any number of rows, from which this one can `take_rows`."""
        return Cache(layers=self._new_layers(DynamicLayer))

    def take_rows(self, source: Cache, rows: Tensor) -> None:
        """Fill this empty cache with these `rows` of one that `for_prompts` has made."""
        for own, given in zip(self.layers, source.layers, strict=True):
            if isinstance(given, DynamicLayer) and given.is_initialized:
                own.update(given.keys[rows], given.values[rows])
            elif isinstance(given, LinearAttentionLayer):
                for index, state in given.conv_states.items():
                    if state is not None:
                        own.update_conv_state(state[rows], index)
                for index, state in given.recurrent_states.items():
                    if state is not None:
                        own.update_recurrent_state(state[rows], index)
                copy_token_count(given, own)

    def _new_layers(self, attention_layer: Callable[[], Any]) -> list[Any]:
        # A full layer serves a sliding window too, by the mask. Transformers' sliding layers count on the host.
        return [attention_layer() if type(one) in _ATTENTION_LAYERS else deepcopy(one) for one in self._like.layers]


def _bytes_of(layer: Any) -> int:
    if isinstance(layer, LinearAttentionLayer):
        states = *layer.conv_states.values(), *layer.recurrent_states.values()
    else:
        states = getattr(layer, "keys", None), getattr(layer, "values", None)
    return sum(state.untyped_storage().nbytes() for state in states if state is not None)


class _GrowingLayer(StaticLayer):
    """A static layer whose `keys` and `values` are the start of longer tensors (batch, heads, allocated, width)."""

    keys: Tensor
    values: Tensor

    def lazy_initialization(self, *states: Any) -> None:
        super().lazy_initialization(*states)
        self._all_keys, self._all_values = self.keys, self.values

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized or keys.shape[2] > 1:
            return super().update(keys, values, *args, **kwargs)
        position = self.cumulative_length[None]  # One token needs no kernels to work out its positions.
        self.keys.index_copy_(2, position, keys)
        self.values.index_copy_(2, position, values)
        position.add_(1)
        return self.keys, self.values

    def resize(self, capacity: int, allocated: int) -> None:
        self.max_cache_len = capacity
        if not self.is_initialized:
            return
        if more := allocated - self._all_keys.shape[2]:
            self._all_keys = functional.pad(self._all_keys, (0, 0, 0, more))
            self._all_values = functional.pad(self._all_values, (0, 0, 0, more))
        self.keys, self.values = self._all_keys[:, :, :capacity], self._all_values[:, :, :capacity]
