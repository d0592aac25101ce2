"""Pads the rank of LoRA on linear layers in a block's graph, so that its products run on the fast kernels.

cuBLAS loads 16 bytes at a time only if each row of a matrix is a multiple of that long. At rank 4, its other kernels
take twice the time. The padding is zeros, so the results and the gradients stay as they are.
"""

import torch
from torch import Tensor, fx
from torch.nn import functional

_MULTIPLE = 8


def pad_ranks(graph: fx.GraphModule) -> None:
    """Rewrite each pair of linear maps without biases, of which the second alone reads the first, in place."""
    for second in graph.graph.find_nodes(op="call_function", target=functional.linear):
        first = second.args[0]
        if not (_is_plain_linear(first) and _is_plain_linear(second) and len(first.users) == 1):
            continue
        rank = first.args[1].meta["example_value"].shape[0]
        if isinstance(rank, int) and (missing := -rank % _MULTIPLE):
            _pad_weight(first, (0, 0, 0, missing))
            _pad_weight(second, (0, missing))
    graph.recompile()


def _is_plain_linear(node: object) -> bool:
    if not isinstance(node, fx.Node) or node.target is not functional.linear or node.kwargs:
        return False
    _, weight, *bias = node.args
    example = weight.meta.get("example_value") if isinstance(weight, fx.Node) else None
    return not any(bias) and isinstance(example, Tensor) and example.ndim == 2


def _pad_weight(linear: fx.Node, padding: tuple[int, ...]) -> None:
    with linear.graph.inserting_before(linear):
        linear.update_arg(1, linear.graph.call_function(torch.constant_pad_nd, (linear.args[1], padding)))
