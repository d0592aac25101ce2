"""Tensors in, tensors out: the CUDA kernels, their gradients, and the PyTorch twin of each.

Shapes: T tokens, H model width, I expert width, E experts, k experts per token, R = T * k routed rows.
"""

from hf_moe.kernels.backend import use_kernels
from hf_moe.kernels.cuda.compiler import set_kernel_cache
from hf_moe.kernels.ffn import expert_ffn
from hf_moe.kernels.grouped import grouped_matmul
from hf_moe.kernels.mixing import mix_activations
from hf_moe.kernels.permute import gather, scatter
from hf_moe.kernels.routing import check_index, drop_overflow, router_logits, softmax_top_k, sort_by_expert
from hf_moe.kernels.twins import ACTIVATIONS, activate
from hf_moe.kernels.types import Activation, Plan, RouterTotals

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "Plan",
    "RouterTotals",
    "activate",
    "check_index",
    "drop_overflow",
    "expert_ffn",
    "gather",
    "grouped_matmul",
    "mix_activations",
    "router_logits",
    "scatter",
    "set_kernel_cache",
    "softmax_top_k",
    "sort_by_expert",
    "use_kernels",
]
