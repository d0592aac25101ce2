"""Launches csrc/few_tokens.cuh: the experts for generation."""

from itertools import count

import torch

from hf_moe.kernels.cuda import rows
from hf_moe.kernels.cuda.operands import Operands, Settings
from hf_moe.kernels.cuda.projections import ProjectionBuffers, Weight, factor_strides
from hf_moe.kernels.runtime.driver import Geometry
from hf_moe.kernels.runtime.launch import Buffer, Launches, Making, ceil_div, instance, launch

_THREADS, _BLOCKS_PER_SM, _COLUMNS, _GROUP = 256, 2, 16, 16


def suits(tokens: int, k: int, num_experts: int) -> bool:
    """Return whether the kernel can take this many assignments, and will seldom have to read an expert twice."""
    return tokens * k <= _THREADS and (tokens <= _GROUP or tokens * k <= _GROUP // 2 * num_experts)


def forward(settings: Settings, operands: Operands, out: Buffer) -> Launches:
    """Fill `out`. The products are in the dtype of `settings`, whatever x and the experts are stored as."""
    tokens, index, dtype = operands.x, operands.index, settings.dtype
    up, down, size = ProjectionBuffers.of(operands.up), ProjectionBuffers.of(operands.down), index.size
    result_rows, launched = tokens.new(size, dtype=torch.int32), count()

    def project(x: Buffer, projection: ProjectionBuffers, n: int, formula: str = "NoActivation") -> Making[Buffer]:
        weight, bias, a, b, lora_scale = projection
        narrow = None
        if a is not None:
            narrow = yield from project(x, ProjectionBuffers(Weight.of(a)), a.shape[1])
        extra_dtypes = [dtype if buffer is None else buffer.dtype for buffer in (bias, b)]
        yield from launch(
            "few_tokens.cuh",
            instance("FewTokens", dtype, x.dtype, reader(weight), *extra_dtypes, index.dtype, formula),
            Geometry(min(size * ceil_div(n, _COLUMNS), _BLOCKS_PER_SM * x.scratch.gpu.multiprocessors), _THREADS),
            x=x, weight=weight.quantized_matrix(), bias=bias,
            lora_a=narrow, lora_b=b, **factor_strides(None if b is None else b.mT),
            index=index, out=(result := x.new(size, n, dtype=dtype)), rows=result_rows,
            size=size, top_k=size // len(x), experts=operands.down.num_experts, n=n, stacked=len(weight.stored) > 1,
            rank=0 if b is None else b.shape[2], lora_scale=lora_scale, follows=next(launched) > 0,
        )  # fmt: skip
        return result

    activations = yield from project(tokens, up, down.weight.mT.out_features, settings.formula)
    y = yield from project(activations, down, tokens.shape[1])
    yield from rows.gather(y, result_rows, operands.weights, settings.top_k, out)


def reader(weight: Weight) -> str:
    """Return the C++ type by which the kernel reads the rows of `weight`."""
    if weight.format is None:
        return instance("PlainRows", weight.stored.dtype)
    return instance("QuantizedRows", weight.decoder)
