"""The private names of torch's compiler and tensor subclasses."""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

flatten, unflatten, map_values = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_map_only

unobserved = torch._C.DisableTorchFunction
"""A context without `__torch_function__`. Under `set_default_device`, that makes each read of a shape a Python call."""


def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """What the default backend of torch.compile makes of a graph."""
    return torch._dynamo.lookup_backend("inductor")(graph, examples)


def allocator(examples: Sequence[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """What makes empty tensors like these as Inductor's code does, in half the time that `torch.empty` takes."""
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")  # on the current device
    index = -1 if device.index is None else device.index
    layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in examples]

    def allocate() -> list[Tensor]:
        before = torch.cuda._exchange_device(index)
        try:
            return [*starmap(empty, layouts)]
        finally:
            torch.cuda._maybe_exchange_device(before)

    return allocate


def unowned(tensor: Tensor) -> Tensor:
    """A view that does not keep the tensor's memory from being given out again."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def let_vary(tensor: Tensor, axes: list[int]) -> None:
    """Have these sizes traced as symbols, wherever the code allows that."""
    torch._dynamo.maybe_mark_dynamic(tensor, axes)


def wrapper_tensor(cls: type[Tensor], like: Tensor, device: torch.device) -> Tensor:
    """An instance of a subclass that has a shape and a dtype, but no memory."""
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)


def own_answer(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `func` as if no argument had a `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)
