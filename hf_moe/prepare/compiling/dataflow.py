"""Finds out from a block's graph whether its backward pass needs the output of its experts.

Most blocks only add that output to their result, and the gradient of a sum needs none of its terms. When such a block
is recomputed, the experts can stop before their down-projection.
"""

import operator
from collections.abc import Iterator

import torch
from torch import fx
from torch.nn import functional

from hf_moe.compat.compiler import is_number

# The derivatives of these operations need no operand's values. Tensor methods are given by name.
_LINEAR = {operator.add, operator.getitem, functional.dropout, "contiguous", "reshape", "to", "view", "view_as"}


def backward_reads_experts(graph: fx.GraphModule) -> bool:
    """Return whether the backward pass of `graph` may read the experts' output. In doubt, the answer is True."""
    calls = [*_experts_in(graph)]
    return not calls or not all(map(_only_passed_on, calls))


def _experts_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the calls of the fused experts, and of each subgraph that holds one."""
    yield from module.graph.find_nodes(op="call_function", target=torch.ops.hf_moe.ffn.default)
    for name, inner in module.named_children():
        if isinstance(inner, fx.GraphModule) and (within := [*_experts_in(inner)]):
            yield from within
            yield from (call for handle in module.graph.find_nodes(op="get_attr", target=name) for call in handle.users)


def _only_passed_on(node: fx.Node) -> bool:
    """Return whether only linear operations lie between `node` and the graph's output."""
    readers = [user for user in node.users if user.op != "output" and user.target != "size"]
    return all(_is_linear(reader) and _only_passed_on(reader) for reader in readers)


def _is_linear(node: fx.Node) -> bool:
    scales = node.target is operator.mul and any(map(is_number, node.args))
    return scales or node.target in _LINEAR
