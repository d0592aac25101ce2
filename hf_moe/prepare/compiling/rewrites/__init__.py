"""Rewrites of a block's traced graph, which the compiler does not find by itself. They change only the rounding."""

from torch import fx

from hf_moe.prepare.compiling.rewrites.lora_layers import fuse_lora_layers
from hf_moe.prepare.compiling.rewrites.lora_ranks import pad_ranks
from hf_moe.prepare.compiling.rewrites.top_k import replace_top_k


def rewrite(graph: fx.GraphModule) -> None:
    """Apply all the rewrites to `graph`, in place."""
    for apply in (pad_ranks, fuse_lora_layers, replace_top_k):
        apply(graph.graph)
    graph.recompile()
