"""The small operations of a decoding step, each in one launch. None has a gradient.

On a few tokens every kernel takes the same few microseconds, so a step's time outside the experts is its number of
kernels. These round where Transformers' and PEFT's own code does, which `reference.py` spells out.
"""

from types import ModuleType

from torch import Tensor

from hf_moe.kernels.backend import FLOATS
from hf_moe.kernels.decoding import reference
from hf_moe.kernels.decoding.reference import NormForm
from hf_moe.kernels.triton_support import uses_triton

__all__ = ["NormForm", "add_low_rank", "rms_norm", "rotate"]


def rms_norm(x: Tensor, weight: Tensor, eps: float, form: NormForm) -> Tensor:
    """Divide `x` (..., width) by the root of its mean square, and scale it by `weight`, which has its dtype."""
    return _implementation(x).rms_norm(x, weight, eps, form)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply a rotary embedding to the first R numbers of each head of `x` (B, heads, 1, width).

    `cos` and `sin` are (B or 1, 1, R), in the dtype of `x`. Each number of the first half turns with one of the second.
    """
    return _implementation(x).rotate(x, cos, sin)


def add_low_rank(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Return `y + scale * (x @ a.T) @ b.T` in the dtype of `y`. The products are in float32."""
    return _implementation(x).add_low_rank(y, x, a, b, scale)


def _implementation(x: Tensor) -> ModuleType:
    if x.dtype not in FLOATS or not uses_triton(x):
        return reference
    from hf_moe.kernels.decoding import programs  # It imports Triton.

    return programs
