"""Recognising the calls of linear layers in a traced graph."""

from typing import NamedTuple

from torch import fx
from torch.nn import functional

from hf_moe.compat.compiler import example_of, is_plain_tensor


class LinearCall(NamedTuple):
    """A `node` that applies a matrix, and its operands."""

    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None


def linear_call(node: object) -> LinearCall | None:
    """Return the call that `node` is, or None unless it is `linear` with plain tensors and a matrix as its weight."""
    if not isinstance(node, fx.Node) or node.target is not functional.linear or node.kwargs:
        return None
    call = LinearCall(node, *node.args)  # type: ignore[arg-type]
    return call if all(map(is_plain_tensor, node.all_input_nodes)) and example_of(call.weight).ndim == 2 else None
