"""Gives the `topk` of a stock router to our kernel. torch's own is made for long rows, and takes far longer."""

import operator

import torch
from torch import Tensor, fx

from hf_moe.compat.compiler import example_of, is_plain_tensor
from hf_moe.kernels.ops.routing import can_find_highest, find_highest


def replace_top_k(graph: fx.Graph) -> None:
    """Rewrite each `topk` that asks for a few of the largest in short rows."""
    for call in [node for node in graph.nodes if node.target in (torch.topk, "topk")]:
        given = dict(zip(("input", "k", "dim", "largest"), call.args, strict=False)) | call.kwargs
        scores, k = given["input"], given["k"]
        is_unpacked = all(user.target is operator.getitem for user in call.users)
        if not (is_unpacked and is_plain_tensor(scores) and given.get("largest", True) is True):
            continue
        example: Tensor = example_of(scores)
        is_along_rows = example.ndim > 0 and given.get("dim", -1) in (-1, example.ndim - 1)
        if is_along_rows and isinstance(k, int) and isinstance(example.shape[-1], int) and can_find_highest(example, k):
            _replace(call, scores, k)


def _replace(call: fx.Node, scores: fx.Node, k: int) -> None:
    graph, ranked = call.graph, scores
    with graph.inserting_before(call):
        for method in ("detach", "float", "contiguous"):
            ranked = graph.call_method(method, (ranked,))
        index = graph.call_function(find_highest, (ranked, k))
        results = graph.call_method("gather", (scores, -1, index)), index
    for user in list(call.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    graph.erase_node(call)
