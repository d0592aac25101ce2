"""Gradient checkpointing of a compiled block, by CUDA graphs where those pay.

This sits below torch.compile's guards, so whatever changes the computation brings another function and other graphs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_moe.gaps import spread
from hf_moe.prepare.compiling.block_graphs import BlockGraphs
from hf_moe.prepare.compiling.recomputation import LaunchedPasses, Passes, device_of, is_differentiable


class Checkpointed:
    """A compiled function of flat inputs, and four ways to call it.

    A checkpointed call keeps only its inputs for the backward pass. A `plain` call is not checkpointed. The others are,
    either `always`, or only `if_graphed`, which is when CUDA graphs can serve the call, or `without_graphs`.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], backward_reads_experts: bool) -> None:
        self._function, self._launched = function, LaunchedPasses(function, backward_reads_experts)
        self.graphs = BlockGraphs(self._launched)

    def plain(self, *inputs: Any) -> Sequence[Any]:
        return self._function(*inputs)

    def always(self, *inputs: Any) -> Sequence[Any]:
        return _Recompute.apply(self.graphs.for_call(inputs) or self._launched, *inputs)

    def without_graphs(self, *inputs: Any) -> Sequence[Any]:
        return _Recompute.apply(self._launched, *inputs)

    def if_graphed(self, *inputs: Any) -> Sequence[Any]:
        graphed = self.graphs.for_call(inputs)
        return self._function(*inputs) if graphed is None else _Recompute.apply(graphed, *inputs)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Any) -> tuple[Any, ...]:
        ctx.passes, ctx.device = passes, device_of(inputs)
        # Activations go through `save_for_backward`, where hooks can offload them.
        ctx.inputs = [_SAVED if _is_activation(value) else value for value in inputs]
        ctx.save_for_backward(*filter(_is_activation, inputs))
        ctx.random_state = _generator(ctx.device).get_state()
        outputs, ctx.differentiable = passes.forward(inputs)
        constants = [output for output, varies in zip(outputs, ctx.differentiable, strict=True) if not varies]
        ctx.mark_non_differentiable(*(output for output in constants if isinstance(output, Tensor)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("A compiled block has no second derivative. For create_graph=True, use compile=False.")
        saved = iter(ctx.saved_tensors)
        inputs = [next(saved) if value is _SAVED else value for value in ctx.inputs]
        given = [d for d, wanted in zip(d_outputs, ctx.differentiable, strict=True) if wanted]
        with _drawing_from(_generator(ctx.device), ctx.random_state):
            return None, *spread(ctx.passes.backward(inputs, given), map(is_differentiable, inputs))


_SAVED = object()
"""Stands for an input that is among the saved tensors."""


def _is_activation(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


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
