"""Where models that release 0.1.0 pickled look for their MoE layers."""

from hf_moe.upcycling.mlp import MoEMLP

__all__ = ["MoEMLP"]
