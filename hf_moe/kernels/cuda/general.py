"""Launchers for csrc/general.cuh. Each fills `out`."""

from ctypes import c_int64

from hf_moe.kernels.runtime.driver import Geometry
from hf_moe.kernels.runtime.launch import Buffer, Launches, ceil_div, instance, launch

_TILE = 64


def linear(x: Buffer, weight: Buffer, bias: Buffer | None, offsets: Buffer, out: Buffer) -> Launches:
    (num_experts, n, depth), strides = weight.shape, map(c_int64, weight.strides)
    return launch(
        "general.cuh",
        instance("GeneralLinear", x.dtype),
        Geometry((ceil_div(len(x), _TILE) + num_experts) * ceil_div(n, _TILE)),
        x=x, weight=weight, bias=bias, offsets=offsets, out=out,
        **dict(zip(("expert_stride", "out_stride", "in_stride"), strides, strict=True)),
        rows=len(x), experts=num_experts, n=n, depth=depth,
    )  # fmt: skip


def weight_gradient(a: Buffer, b: Buffer, offsets: Buffer, out: Buffer) -> Launches:
    num_experts, m, n = out.shape
    kernel = instance("GeneralWeightGradient", a.dtype, out.dtype)
    geometry = Geometry(num_experts * ceil_div(m, _TILE) * ceil_div(n, _TILE))
    return launch("general.cuh", kernel, geometry, a=a, b=b, offsets=offsets, out=out, rows=len(a), m=m, n=n)
