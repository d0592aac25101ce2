"""Routers, experts and the layer that joins them, as plain PyTorch modules.

Shapes: T tokens, H model width, I expert width, E experts, k experts per token.
"""

from hf_moe.layers.experts import Experts
from hf_moe.layers.feed_forward import FeedForward, FeedForwardExperts
from hf_moe.layers.grouped_linear import GroupedLinear
from hf_moe.layers.layer import MoELayer
from hf_moe.layers.low_rank import LowRankExperts
from hf_moe.layers.routers import GShardRouter, NoisyTopKRouter, SigmoidRouter, SwitchRouter
from hf_moe.layers.routing import Router, Routing
from hf_moe.layers.top_k import TopKRouter

__all__ = [
    "Experts",
    "FeedForward",
    "FeedForwardExperts",
    "GShardRouter",
    "GroupedLinear",
    "LowRankExperts",
    "MoELayer",
    "NoisyTopKRouter",
    "Router",
    "Routing",
    "SigmoidRouter",
    "SwitchRouter",
    "TopKRouter",
]
