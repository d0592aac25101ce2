"""The private names of torch's compiler and allocator. They hold from torch 2.11 to 2.13."""

import warnings
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten

unobserved = torch._C.DisableTorchFunction
"""A context that switches `__torch_function__` off. Under `set_default_device`, it slows each read of a shape."""

_INDUCTOR_SETTINGS = {
    # These two compare the number of tokens with other sizes, and compile again when a batch falls on the other side.
    "shape_padding": False,
    "triton.mix_order_reduction": False,
    # No timing may choose the order of a sum, or a resumed run could differ from an unbroken one.
    "deterministic": True,
}


def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """Compile `graph` with the default backend of torch.compile, into code that serves every length alike."""
    backend: Callable[..., Any] = torch._dynamo.lookup_backend("inductor")
    with warnings.catch_warnings():
        # Neither is for our users to act on. The only float32 products are the routers', which need their precision.
        warnings.filterwarnings("ignore", r"\s*(TensorFloat32 tensor cores|Online softmax is disabled)")
        return backend(graph, examples, config_patches=_INDUCTOR_SETTINGS)


def example_of(argument: object) -> Any:
    """Return what an `argument` in a traced graph stands for: a tensor without contents, a symbol or a constant."""
    return argument.meta.get("example_value") if isinstance(argument, torch.fx.Node) else argument


def set_example(node: torch.fx.Node, example: Tensor) -> None:
    """Say what a `node` that was added to a traced graph stands for."""
    node.meta["example_value"] = example


def is_plain_tensor(argument: object) -> bool:
    """Return whether an `argument` in a traced graph is a tensor, and of no subclass with operators of its own."""
    return isinstance(example_of(argument), torch._subclasses.FakeTensor)


def is_number(argument: object) -> bool:
    """Return whether an `argument` in a traced graph is a Python number, be it a constant or a symbol."""
    return isinstance(example_of(argument), int | float | torch.SymInt | torch.SymFloat)


def allocator(examples: Sequence[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Return a function that makes empty tensors like `examples`, in half the time that `torch.empty` takes."""
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")  # It allocates on the current device.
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
    """Return a view of `tensor` that does not keep the allocator from giving its memory out again."""
    return tensor_at(tensor.untyped_storage().data_ptr(), tensor, tensor.device)


def tensor_at(address: int, like: Tensor, device: torch.device) -> Tensor:
    """Return a tensor laid out as `like` is, whose storage starts at `address` on `device` and is not its own."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, like.untyped_storage().nbytes())
    return like.new_empty(0, device=device).set_(storage, like.storage_offset(), like.shape, like.stride())


def let_vary(tensor: Tensor, axes: list[int]) -> None:
    """Have torch.compile trace these sizes of `tensor` as symbols, wherever the code allows that."""
    torch._dynamo.maybe_mark_dynamic(tensor, axes)


def is_marked_to_vary(tensor: Tensor) -> bool:
    """Return whether torch.compile has been told to trace some size of `tensor` as a symbol."""
    return "_dynamo_weak_dynamic_indices" in vars(tensor)


def unshare_active_adapters(block: torch.nn.Module) -> None:
    """Give each of PEFT's layers in `block` its own list of active adapters, as `set_adapter` does (PEFT 0.21, 0.22).

    At first they may share one list. torch.compile guards on that, and would compile again once DPO has switched to its
    reference adapter and back.
    """
    for module in block.modules():
        if isinstance(active := vars(module).get("_active_adapter"), list):
            vars(module)["_active_adapter"] = list(active)
