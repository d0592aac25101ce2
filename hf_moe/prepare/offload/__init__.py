"""Frozen experts that live in the host's memory, and stream to the GPU a layer ahead of their use."""

from hf_moe.prepare.offload.host_memory import check_host_memory, pinned_empty
from hf_moe.prepare.offload.placement import kept_layers, offload_experts, offload_obstacle
from hf_moe.prepare.offload.stream import BUFFERS, offloadable_parameters, offloaded_parameters, on_device

__all__ = [
    "BUFFERS",
    "check_host_memory",
    "kept_layers",
    "offload_experts",
    "offload_obstacle",
    "offloadable_parameters",
    "offloaded_parameters",
    "on_device",
    "pinned_empty",
]
