"""Finds the frozen linear layers with LoRA in a block's graph, and makes each of them one call of `lora_linear`."""

import operator
from typing import NamedTuple

import torch
from torch import fx
from torch.nn import functional

from hf_moe.compat.compiler import example_of, is_number
from hf_moe.kernels.ops.lora_linear import lora_linear
from hf_moe.prepare.compiling.rewrites.linear_calls import LinearCall, linear_call

_READ_ONLY = {"item", "to", operator.mul, functional.linear, torch.constant_pad_nd}


class _Layer(NamedTuple):
    """The nodes of `total = frozen(x) + b(a(x)) * scale`, which is how PEFT's linear layers apply LoRA."""

    frozen: LinearCall
    a: LinearCall
    b: LinearCall
    scaled: fx.Node
    total: fx.Node


def fuse_lora_layers(graph: fx.Graph) -> None:
    """Rewrite each such layer that has no dropout, and in which only LoRA's two factors train."""
    for total in graph.find_nodes(op="call_function", target=operator.add):
        if (layer := _layer_ending_in(total)) and _is_plain(layer) and _is_self_contained(layer):
            _fuse(layer)


def _layer_ending_in(total: fx.Node) -> _Layer | None:
    base, scaled = total.args
    if not isinstance(scaled, fx.Node) or scaled.target is not operator.mul or not is_number(scaled.args[1]):
        return None
    if not ((frozen := linear_call(base)) and (b := linear_call(scaled.args[0])) and (a := linear_call(b.x))):
        return None
    uncast = a.x.args[0] if a.x.target == "to" else a.x  # PEFT casts the input to its factors' dtype.
    return _Layer(frozen, a, b, scaled, total) if frozen.x in (a.x, uncast) else None


def _is_plain(layer: _Layer) -> bool:
    """Return whether only the factors train, and the two products are alike in shape, dtype and device."""
    frozen, a, b, *_ = layer
    trains = any(example_of(operand).requires_grad for operand in (frozen.weight, frozen.bias) if operand)
    base, update = ((tensor.shape, tensor.dtype, tensor.device) for tensor in map(example_of, (frozen.node, b.node)))
    return not (trains or a.bias or b.bias) and base == update


def _is_self_contained(layer: _Layer) -> bool:
    """Return whether no other code reads the layer's partial results, or could write to its input meanwhile."""
    node = layer.frozen.node
    while node.target in _READ_ONLY:
        node = node.next
    parts = layer.frozen.node, layer.a.node, layer.b.node, layer.scaled
    return node is layer.total and layer.frozen.node < layer.a.node and all(len(part.users) == 1 for part in parts)


def _fuse(layer: _Layer) -> None:
    frozen, a, b, scaled, total = layer
    graph, dtype = total.graph, example_of(total).dtype  # Under autocast the operands may have another dtype.
    with graph.inserting_before(total):
        scaled_b = graph.call_function(operator.mul, (b.weight, scaled.args[1]))
        second = graph.call_method("contiguous", (graph.call_method("t", (scaled_b,)),))
        operands = frozen.x, frozen.weight, frozen.bias, a.weight, second
        cast = tuple(operand and graph.call_method("to", (operand, dtype)) for operand in operands)
        results = graph.call_function(lora_linear, cast)
        total.replace_all_uses_with(graph.call_function(operator.getitem, (results, 0)), propagate_meta=True)
    for node in (total, scaled, b.node, a.node, frozen.node):
        graph.erase_node(node)
