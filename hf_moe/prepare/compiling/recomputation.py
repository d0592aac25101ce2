"""A compiled block's two passes under checkpointing, as functions of its flat inputs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_moe.kernels.ops.recomputation import Results, wanting
from hf_moe.prepare.compiling.inputs import is_differentiable


class Passes(Protocol):
    """The forward pass of a block, and its backward pass, which runs the forward pass again first."""

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        """Return the outputs, and which of them are differentiable."""

    def backward(self, inputs: Sequence[Any], d_outputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Map the gradients of the differentiable outputs, None for zeros, to those of the differentiable inputs."""


class LaunchedPasses:
    """`Passes` whose kernels the host launches one by one."""

    def __init__(self, function: Callable[..., Sequence[Any]], backward_reads_experts: bool) -> None:
        self._function, self._backward_reads_experts = function, backward_reads_experts

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        with wanting(Results.OUTPUT):
            _, outputs = self._run(inputs)
        return [o.detach() if isinstance(o, Tensor) else o for o in outputs], [*map(is_differentiable, outputs)]

    def backward(self, inputs: Sequence[Any], d_outputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        with wanting(Results.ALL if self._backward_reads_experts else Results.INTERMEDIATES):
            leaves, outputs = ([*filter(is_differentiable, values)] for values in self._run(inputs))
        given = [torch.zeros_like(output) if d is None else d for output, d in zip(outputs, d_outputs, strict=True)]
        return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)

    def _run(self, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        leaves = [value.detach().requires_grad_() if is_differentiable(value) else value for value in inputs]
        with torch.enable_grad():
            return leaves, self._function(*leaves)
