"""Pads the rank of LoRA on linear layers in a block's graph, so that its products run on the fast kernels.

cuBLAS loads 16 bytes at a time only if each row of a matrix is a multiple of that long. At rank 4, its other kernels
take twice the time. The padding is zeros, so the results and the gradients stay as they are.
"""

import torch
from torch import fx
from torch.nn import functional

from hf_moe.compat.compiler import example_of, set_example
from hf_moe.prepare.compiling.rewrites.linear_calls import LinearCall, linear_call

_MULTIPLE = 8


def pad_ranks(graph: fx.Graph) -> None:
    """Rewrite each pair of linear maps without biases, of which the second alone reads the first."""
    for second in filter(None, map(linear_call, graph.find_nodes(op="call_function", target=functional.linear))):
        first = linear_call(second.x)
        if first is None or first.bias or second.bias or len(first.node.users) > 1:
            continue
        rank = example_of(first.weight).shape[0]
        if isinstance(rank, int) and (missing := -rank % _MULTIPLE):
            _pad_weight(first, (0, 0, 0, missing))
            _pad_weight(second, (0, missing))


def _pad_weight(call: LinearCall, padding: tuple[int, ...]) -> None:
    with call.node.graph.inserting_before(call.node):
        padded = call.node.graph.call_function(torch.constant_pad_nd, (call.weight, padding))
    set_example(padded, functional.pad(example_of(call.weight), padding))
    call.node.update_arg(1, padded)
