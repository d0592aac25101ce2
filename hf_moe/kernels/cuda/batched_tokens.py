"""Launches csrc/batched_tokens.cuh: the experts for generation in large batches."""

import torch

from hf_moe.kernels.cuda import routing, rows
from hf_moe.kernels.cuda.few_tokens import reader
from hf_moe.kernels.cuda.operands import Operands, Settings
from hf_moe.kernels.cuda.projections import ProjectionBuffers, factor_strides
from hf_moe.kernels.cuda.routing import PlanAddresses
from hf_moe.kernels.runtime.driver import Geometry
from hf_moe.kernels.runtime.launch import Buffer, Launches, Making, ceil_div, instance, launch

_THREADS, _WARPS, _WEIGHT_ROWS_OF_A_WARP = 128, 4, 32
_RESIDENT_WARPS = 2048
_MOST_ROWS_FOR_AN_EXPERT = 12
"""On average. A warp takes 16 rows at once, and reads the weights again for any more."""


def suits(tokens: int, k: int, num_experts: int) -> bool:
    """Return whether the kernel will seldom have to read an expert twice."""
    return tokens * k <= _MOST_ROWS_FOR_AN_EXPERT * num_experts


def fills_the_gpu(assignments: int, num_experts: int, hidden: int) -> bool:
    """Return whether the down-projection has work for every warp that a large GPU holds, though none splits a sum."""
    return min(assignments, num_experts) * hidden >= _RESIDENT_WARPS * _WEIGHT_ROWS_OF_A_WARP


def forward(settings: Settings, operands: Operands, out: Buffer) -> Launches:
    """Fill `out`. The products are in the dtype of `settings`, whatever x and the experts are stored as."""
    tokens, index, dtype, num_experts = operands.x, operands.index, settings.dtype, operands.down.num_experts
    up, down, size = ProjectionBuffers.of(operands.up), ProjectionBuffers.of(operands.down), index.size
    flat_plan = tokens.new(routing.plan_length(size, num_experts), dtype=torch.int32)
    plan = PlanAddresses.of(flat_plan, size)

    def project(x: Buffer, projection: ProjectionBuffers, n: int, formula: str = "NoActivation") -> Making[Buffer]:
        weight, bias, a, b, lora_scale = projection
        narrow, rank = None, 0 if a is None else a.shape[1]
        if a is not None:
            yield from launch(
                "batched_tokens.cuh",
                instance("NarrowRows", dtype, x.dtype, a.dtype, index.dtype),
                Geometry(ceil_div(size * rank, _WARPS), _THREADS),
                x=x, lora_a=a, index=index, rows=plan.rows, narrow=(narrow := x.new(size, rank, dtype=dtype)),
                size=size, top_k=settings.top_k, rank=rank, depth=x.shape[1], gathers=x is tokens,
            )  # fmt: skip
        extra_dtypes = [dtype if buffer is None else buffer.dtype for buffer in (bias, b)]
        yield from launch(
            "batched_tokens.cuh",
            instance("BatchedTokens", dtype, x.dtype, reader(weight), *extra_dtypes, formula),
            Geometry(ceil_div(weight.out_features, _WARPS * _WEIGHT_ROWS_OF_A_WARP), _THREADS, layers=num_experts),
            x=x, tokens=plan.tokens if x is tokens else None, weight=weight.quantized_matrix(), bias=bias,
            narrow=narrow, lora_b=b, **factor_strides(None if b is None else b.mT),
            offsets=plan.offsets, busiest=plan.busiest, out=(result := x.new(size, n, dtype=dtype)),
            n=n, stacked=len(weight.stored) > 1, rank=rank, lora_scale=lora_scale,
        )  # fmt: skip
        return result

    yield from routing.rank("Sort", index, None, flat_plan, num_experts)
    activations = yield from project(tokens, up, down.weight.mT.out_features, settings.formula)
    y = yield from project(activations, down, tokens.shape[1])
    yield from rows.gather(y, plan.rows, operands.weights, settings.top_k, out)
