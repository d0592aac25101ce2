"""Decoder blocks under torch.compile. All blocks of one kind share a graph."""

import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import Cache

from hf_moe.compat.autograd import saved_tensors_are_hooked
from hf_moe.compat.compiler import inductor, is_marked_to_vary, let_vary, unshare_active_adapters
from hf_moe.nn.projections import Refill, owner_of
from hf_moe.prepare.compiling.checkpointing import Checkpointed, Substitutes
from hf_moe.prepare.compiling.dataflow import backward_reads_experts
from hf_moe.prepare.compiling.inputs import Roles
from hf_moe.prepare.compiling.rewrites import rewrite
from hf_moe.prepare.rounding import power_of_two_within, round_up
from hf_moe.prepare.sites.blocks import BlockCall, BlockResult, Blocks, Choices, run_block

MOST_GRAPHED_TOKENS = 8192
"""A pass with more tokens gets no CUDA graph, since the GPU then takes longer than the host anyway."""
MOST_GRAPHED_WEIGHTS = 2**26
"""A block with more trainable expert parameters gets no CUDA graph: copying their gradients out would take too long."""
MOST_RECOMPUTED_WORK = 2**34
"""A block is checkpointed unasked, for the sake of CUDA graphs, if its tokens times its squared width is at most this.
The GPU runs such a block twice in less time than the host takes to launch it once."""
LENGTHS_PER_DOUBLING = 16
"""Long rows are filled up to this many lengths between one power of two and the next, which wastes 2% on average."""
NEGLIGIBLE_WORK, MOST_FILLERS = 2**30, 1024
"""Shorter rows may get up to so many fillers, as long as they times the squared width stay within this work. Each new
length costs the host more time than those cost the GPU."""


class CompiledBlocks(Blocks):
    """Compiles the passes of a model in training mode. Others are few, and each kind would cost a compilation.

    Attributes:
        functions: What each compilation has made.
        uses_graphs: Whether CUDA graphs may be captured. They keep memory that a longer pass may need.
    """

    is_compiled = True

    def __init__(self) -> None:
        # torch limits the graphs of one code object, and other models should not use up this one's.
        own = types.FunctionType(run_block.__code__.replace(), run_block.__globals__)
        self._compiled = torch.compile(own, backend=lambda graph, examples: self._backend(graph, examples))
        self._way_to_call: Callable[..., Any] = Checkpointed.plain
        self._sizes: set[int] | None = None
        self._sizes_vary = False
        self._known_blocks: set[int] = set()
        self.functions: list[Checkpointed] = []
        self.uses_graphs = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def row_length(self, tokens: int, width: int) -> int:
        self._sizes_vary = True  # The first compilation then serves every length.
        cheap_step = min(power_of_two_within(NEGLIGIBLE_WORK // width**2), MOST_FILLERS)
        step = max(cheap_step, power_of_two_within(tokens // LENGTHS_PER_DOUBLING))
        step = min(step, max(64, 2 * power_of_two_within(tokens - 1)))  # A very short row is at most doubled.
        return round_up(tokens, step)

    def run(self, call: BlockCall, choices: Choices) -> BlockResult:
        if not call.block.training:
            return super().run(call, choices)
        is_brief = call.hidden.numel() * call.hidden.shape[-1] <= MOST_RECOMPUTED_WORK
        # Someone else's checkpoint needs the same tensors saved in both of its passes.
        may_recompute = torch.is_grad_enabled() and not saved_tensors_are_hooked()
        if self.uses_graphs and is_brief and may_recompute and _suits_graphs(call):
            return self._run_repeatably(call, Checkpointed.if_graphed)
        return self._run(call, choices, Checkpointed.plain)

    def run_checkpointed(self, call: BlockCall, checkpoint: Callable[..., Any]) -> BlockResult:
        if _suits_graphs(call):
            return self._run_repeatably(call, Checkpointed.always if self.uses_graphs else Checkpointed.without_graphs)
        return super().run_checkpointed(call, checkpoint)

    def _run_repeatably(self, call: BlockCall, way_to_call: Callable[..., Any]) -> BlockResult:
        """Run a block such that its recomputation makes the same choices."""
        choices = call.initial_choices()
        substitutes: Substitutes = {}
        output, observed = self._run(call, choices, partial(way_to_call, substitutes=substitutes))
        for initial, seen in zip(choices, observed, strict=True):
            if initial is not None and seen.choices is not None:
                substitutes[id(initial)] = seen.choices
        return output, observed

    def _run(self, call: BlockCall, choices: Choices, way_to_call: Callable[..., Any]) -> BlockResult:
        if any(isinstance(value, Cache) for value in (*call.args, *call.forward.keywords.values())):
            if torch.is_grad_enabled():
                warnings.warn("A pass that fills a cache is not compiled. Train with use_cache=False.", stacklevel=1)
            return super().run(call, choices)
        if not torch.is_grad_enabled():  # The first block's input may still ask for a gradient, unlike the others'.
            call = call._replace(args=(call.hidden.detach(), *call.args[1:]))
        if id(call.block) not in self._known_blocks:
            self._known_blocks.add(id(call.block))
            unshare_active_adapters(call.block)
        self._mark_varying_sizes(call, choices)
        with _borrowing_experts(call) as refill:
            self._way_to_call = way_to_call if refill is None else partial(_refilling, refill, way_to_call)
            try:
                return self._compiled(call.forward, call.sites, call.mask, choices, *call.args)
            finally:
                self._way_to_call = Checkpointed.plain

    def _mark_varying_sizes(self, call: BlockCall, choices: Choices) -> None:
        """Once batches have differed, let all their sizes vary. torch would find them one compilation at a time."""
        batch, length = call.hidden.shape[:2]
        sizes = {batch, length, batch * length} - {1}
        self._sizes_vary, self._sizes = self._sizes_vary or self._sizes not in (None, sizes), sizes
        if not self._sizes_vary:
            return
        for tensor in _tensors_in((call.mask, choices, call.args, call.forward.keywords)):
            if is_marked_to_vary(tensor):  # The blocks of a pass share most of their inputs.
                continue
            # A width may equal the number of tokens by chance, and is the last axis of floating-point tensors.
            shape = tensor.shape[:-1] if tensor.is_floating_point() and tensor.ndim < 4 else tensor.shape
            let_vary(tensor, [axis for axis, size in enumerate(shape) if size in sizes])

    def _backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        roles, reads = Roles.of(examples), backward_reads_experts(graph)
        rewrite(graph)
        self.functions.append(checkpointed := Checkpointed(inductor(graph, examples), roles, reads))
        return lambda *inputs: self._way_to_call(checkpointed, *inputs)


def _borrowing_experts(call: BlockCall) -> AbstractContextManager[Refill | None]:
    """Return a context in which a block with offloaded experts looks like any other, and so shares their graph.

    An owner lends one layer at a time. In a block with several, each borrows its own weights, outside the graph.
    """
    if len(call.sites) != 1 or (owner := owner_of(experts := call.sites[0].experts)) is None:
        return nullcontext()
    return owner.lend(experts, call.hidden.device)


def _refilling(refill: Refill, way_to_call: Callable[..., Any], *arguments: Any) -> Any:
    """Call a compiled function, and have its backward pass begin by getting the borrowed weights back."""

    def before_backward(_: object) -> None:
        refill()

    outputs = way_to_call(*arguments)
    for node in {output.grad_fn for output in outputs if isinstance(output, Tensor)} - {None}:
        node.register_prehook(before_backward)  # type: ignore[union-attr]
    return outputs


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors in nested tuples, lists and dicts. This runs for every block, and torch's pytrees are slow."""
    for value in values:
        if isinstance(value, tuple | list | dict):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, Tensor):
            yield value


def _suits_graphs(call: BlockCall) -> bool:
    """Return whether CUDA graphs can serve this call of a block, and would save time."""
    # Sharded weights move from call to call, and an exchange of tokens waits for the host.
    is_sharded = isinstance(call.block, FSDPModule) or any(site.exchange is not None for site in call.sites)
    if is_sharded or call.hidden.shape[:2].numel() > MOST_GRAPHED_TOKENS:
        return False
    trained = [weight for site in call.sites for weight in site.experts.parameters() if weight.requires_grad]
    return sum(weight.numel() for weight in trained) <= MOST_GRAPHED_WEIGHTS
