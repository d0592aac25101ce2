"""A frozen dense layer with LoRA as one operator, which compiled blocks call in place of three linear maps and a sum.

Done one by one, those would write two results of the full width and read both again. The gradient of the input is the
same operator, with the weight transposed and the two factors exchanged.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.kernels.backend import HALF, backend_for
from hf_moe.kernels.cuda import gemm
from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.runtime.routine import submit


@torch.library.custom_op("hf_moe::lora_linear", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _compute(x: Tensor, weight: Tensor, bias: Tensor | None, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x @ weight.T + bias + narrow @ second`, and the `narrow = x @ first.T` that lies on the way to it.

    Args:
        x: (..., in). All the operands have its dtype.
        weight: (out, in). It gets no gradient.
        bias: (out,), or None. It gets no gradient.
        first: (rank, in), which is LoRA's A.
        second: (rank, out), which is LoRA's B, transposed and scaled.
    """
    rows, backend = _rows(x), backend_for(x)
    narrow = functional.linear(rows, first)
    if _suits_our_gemm(backend, weight, second):
        y = rows.new_empty((len(rows), len(weight)))
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        submit(gemm.dense_linear, rows.contiguous(), weight[None], bias, narrow, second.contiguous(), y, backend)
    else:  # The frozen product is bound by arithmetic, so reading LoRA's result costs it next to nothing.
        y = functional.linear(narrow, second.T, bias).addmm_(rows, weight.T)
    return y.view(*x.shape[:-1], len(weight)), narrow


def _suits_our_gemm(backend: str, weight: Tensor, second: Tensor) -> bool:
    """Return whether the experts' GEMM can read these operands, and is preferred to cuBLAS for a result this wide."""
    if backend == "torch" or weight.dtype not in HALF or any(size % 8 for size in (*weight.shape, len(second))):
        return False
    return GENERATIONS[backend].runs_dense_lora(len(weight))


def _shapes(x: Tensor, weight: Tensor, _bias: Tensor | None, first: Tensor, _second: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], weight.shape[0])), x.new_empty((_rows(x).shape[0], first.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (x, weight, _, first, second), (_, narrow) = inputs, output
    ctx.save_for_backward(x, weight, first, second, narrow)


def _gradients(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, first, second, narrow = ctx.saved_tensors
    if ctx.needs_input_grad[0]:
        dx, d_narrow = lora_linear(dy, weight.T, None, second, first)
    else:
        dx, d_narrow = None, functional.linear(_rows(dy), second)
    d_second = (_rows(dy).T @ narrow).T  # This order gives it B's layout, so that autograd need not copy it.
    return dx, None, None, d_narrow.T @ _rows(x), d_second


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


_compute.register_fake(_shapes)
_compute.register_autograd(_gradients, setup_context=_save)
lora_linear = torch.ops.hf_moe.lora_linear.default
