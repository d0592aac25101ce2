"""The experts for tokens that need no gradient and are few for each expert, as in generation."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_moe.gaps import present
from hf_moe.kernels.cuda import batched_tokens, few_tokens
from hf_moe.kernels.cuda.operands import Operands, Settings
from hf_moe.kernels.formats import QuantizedWeight
from hf_moe.kernels.ops.autograd import opaque
from hf_moe.kernels.ops.flattening import SETTINGS_SCHEMA, Flat, unflatten
from hf_moe.kernels.ops.fused import Refetches, Run
from hf_moe.kernels.runtime.routine import Routine, cached
from hf_moe.kernels.types import Adapter, Projection, StackedWeight


def suits(tokens: int, top_k: int, up: Projection, down: Projection) -> bool:
    """Return whether one of the two kernels for generation should run. They cannot read transposed weights."""
    is_few = any(kernel.suits(tokens, top_k, down.num_experts) for kernel in (few_tokens, batched_tokens))
    return is_few and _by_rows(up.weight) and _by_rows(down.weight)


def experts(settings: Settings, operands: Operands) -> Run:
    """Return a function that runs the experts on operands laid out like these."""
    if torch.compiler.is_compiling():
        return lambda tensors, _: _operator(tensors, *settings)
    x, index, weights, up, down = operands
    x, index, weights = x.contiguous(), index.contiguous(), weights.float().contiguous()
    examples = Operands(x, index, weights, _readable(up), _readable(down))
    routine = Routine(x.device, _kernel(operands).forward, (settings, examples), [x.new_empty(x.shape)])

    def run(tensors: Flat, _: Refetches) -> Tensor:
        (y,) = routine(present(tensors))
        return y

    return run


def _kernel(operands: Operands) -> ModuleType:
    """Where both kernels suit, the one for batches decodes quantized weights faster, given enough of them."""
    (tokens, top_k), hidden, down = operands.index.shape, operands.x.shape[1], operands.down
    if not few_tokens.suits(tokens, top_k, down.num_experts):
        return batched_tokens
    decodes_faster = down.format is not None and batched_tokens.fills_the_gpu(tokens * top_k, down.num_experts, hidden)
    return batched_tokens if decodes_faster else few_tokens


def _by_rows(weight: StackedWeight) -> bool:
    return (weight.codes if isinstance(weight, QuantizedWeight) else weight).stride(2) == 1


def _readable(projection: Projection) -> Projection:
    """The kernel takes any dtype as it is. It needs every tensor contiguous, except for an adapter's B."""
    weight, bias, adapter, _ = projection
    if isinstance(weight, QuantizedWeight):
        weight = QuantizedWeight(weight.format, weight.codes.contiguous(), weight.scales.contiguous())
    else:
        weight = weight.contiguous()
    adapter = adapter and Adapter(adapter.a.contiguous(), adapter.b, adapter.scale)
    return Projection(weight, None if bias is None else bias.contiguous(), adapter)


def _launch(tensors: Flat, *fields: Any) -> Tensor:
    settings = Settings(*fields)
    run = cached((experts, settings), tensors, lambda: experts(settings, unflatten(tensors, settings)))
    return run(tensors, None)


def _shapes(tensors: Flat, *fields: Any) -> Tensor:
    x = unflatten(tensors, Settings(*fields)).x
    return x.new_empty(x.shape)


_operator = opaque("ffn_few_tokens", _launch, _shapes, f"(Tensor?[] tensors, {SETTINGS_SCHEMA}) -> Tensor")
