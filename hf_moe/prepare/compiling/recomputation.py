"""A compiled block's two passes under checkpointing, as functions of its flat inputs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from hf_moe.compat.autograd import saved_tensors_are_hooked
from hf_moe.kernels.ops.recomputation import Results, wanting
from hf_moe.prepare.compiling.inputs import Places, at, is_differentiable, with_values


class Passes(Protocol):
    """The forward pass of a block, and its backward pass, which runs the forward pass again first."""

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        """Return the outputs, and which of them are differentiable."""

    def backward(self, inputs: Sequence[Any], d_outputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Map the gradients of the differentiable outputs, None for zeros, to those of the differentiable inputs."""


class LaunchedPasses:
    """`Passes` whose kernels the host launches one by one. Gradients are taken for the `differentiable` inputs."""

    def __init__(
        self, function: Callable[..., Sequence[Any]], differentiable: Places, backward_reads_experts: bool
    ) -> None:
        self._function, self._differentiable = function, differentiable
        self._backward_reads_experts = backward_reads_experts

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        with wanting(Results.OUTPUT):
            _, outputs = self._run(inputs)
        return [o.detach() if isinstance(o, Tensor) else o for o in outputs], [*map(is_differentiable, outputs)]

    def backward(self, inputs: Sequence[Any], d_outputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        with wanting(Results.ALL if self._backward_reads_experts else Results.INTERMEDIATES):
            leaves, results = self._run(inputs)
        outputs = [*filter(is_differentiable, results)]
        given = [torch.zeros_like(output) if d is None else d for output, d in zip(outputs, d_outputs, strict=True)]
        return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)

    def _run(self, inputs: Sequence[Any]) -> tuple[list[Tensor], Sequence[Any]]:
        leaves = [tensor.detach().requires_grad_() for tensor in at(inputs, self._differentiable)]
        with torch.enable_grad(), _saving_as_is():
            return leaves, self._function(*with_values(inputs, self._differentiable, leaves))


def _saving_as_is() -> AbstractContextManager[None]:
    """Return a context in which a caller's hooks for saved tensors do not apply.

    What a block saves lasts only for one call, so it is not worth offloading. Compiled code also relies on its strides.
    """
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor) if saved_tensors_are_hooked() else nullcontext()
