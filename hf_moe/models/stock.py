"""The released name of `experts_forward`, by which a program may register it under a name of its own."""

from hf_moe.experts.stock import experts_forward

__all__ = ["experts_forward"]
