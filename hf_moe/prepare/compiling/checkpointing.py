"""Gradient checkpointing of a compiled block, by CUDA graphs where those pay.

This sits below torch.compile's guards, so whatever changes the computation brings another function and other graphs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hf_moe.kernels.runtime.layouts import conformed, layouts_of
from hf_moe.prepare.compiling.block_graphs import BlockGraphs
from hf_moe.prepare.compiling.inputs import Roles, at, with_values
from hf_moe.prepare.compiling.recomputation import LaunchedPasses, Passes

Substitutes = dict[int, Tensor]
"""Maps the `id` of an input to the tensor that the recomputation gets in its place, such as the experts that the first
pass chose. The caller fills it in once that pass has returned."""


class Checkpointed:
    """A compiled function of flat inputs, and four ways to call it.

    A checkpointed call keeps only its inputs for the backward pass. A `plain` call is not checkpointed. The others are,
    either `always`, or only `if_graphed`, which is when CUDA graphs can serve the call, or `without_graphs`.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], roles: Roles, backward_reads_experts: bool) -> None:
        self._function, self._roles = function, roles
        self._launched = LaunchedPasses(function, roles.differentiable, backward_reads_experts)
        self.graphs = BlockGraphs(self._launched, roles)

    def plain(self, *inputs: Any) -> Sequence[Any]:
        return self._function(*inputs)

    def always(self, *inputs: Any, substitutes: Substitutes) -> Sequence[Any]:
        return self._checkpoint(self.graphs.for_call(inputs) or self._launched, inputs, substitutes)

    def without_graphs(self, *inputs: Any, substitutes: Substitutes) -> Sequence[Any]:
        return self._checkpoint(self._launched, inputs, substitutes)

    def if_graphed(self, *inputs: Any, substitutes: Substitutes) -> Sequence[Any]:
        graphed = self.graphs.for_call(inputs)
        return self._function(*inputs) if graphed is None else self._checkpoint(graphed, inputs, substitutes)

    def _checkpoint(self, passes: Passes, inputs: Sequence[Any], substitutes: Substitutes) -> Sequence[Any]:
        return _Recompute.apply(passes, self._roles, inputs, substitutes, *at(inputs, self._roles.differentiable))


class _Recompute(torch.autograd.Function):
    """Runs a block's forward pass, and keeps only its inputs, from which the backward pass runs it again.

    Each tensor argument costs the host time. So `inputs` is one sequence, and only the differentiable inputs follow it
    as arguments of their own, for autograd to see.
    """

    @staticmethod
    def forward(
        ctx: Any, passes: Passes, roles: Roles, inputs: Sequence[Any], substitutes: Substitutes, *_: Tensor
    ) -> tuple[Any, ...]:
        ctx.passes, ctx.roles, ctx.substitutes = passes, roles, substitutes
        ctx.set_materialize_grads(False)
        # Activations go through `save_for_backward`, where hooks can offload them, and may change their layouts.
        activations = at(inputs, roles.activations)
        ctx.save_for_backward(*activations)
        ctx.identities = [*map(id, activations)]
        ctx.layouts = layouts_of(activations)
        ctx.other_inputs = with_values(inputs, roles.activations, [None] * len(activations))
        ctx.random_state = _generator(roles.device).get_state()
        outputs, ctx.differentiable = passes.forward(inputs)
        constants = [output for output, varies in zip(outputs, ctx.differentiable, strict=True) if not varies]
        ctx.mark_non_differentiable(*(output for output in constants if isinstance(output, Tensor)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A compiled block has no second derivative. For create_graph=True, use compile=False.")
        roles = ctx.roles
        activations = [*map(ctx.substitutes.get, ctx.identities, ctx.saved_tensors)]
        inputs = with_values(ctx.other_inputs, roles.activations, conformed(activations, ctx.layouts))
        given = [d for d, wanted in zip(d_outputs, ctx.differentiable, strict=True) if wanted]
        with _drawing_from(_generator(roles.device), ctx.random_state):
            return None, None, None, None, *ctx.passes.backward(inputs, given)


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


@contextmanager
def _drawing_from(generator: torch.Generator, state: Tensor) -> Iterator[None]:
    """Have `generator` repeat the random numbers that it drew from `state`, and then go on as if it had not."""
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
