"""CUDA graphs for the passes of compiled blocks, and the rule for when to capture them.

A graph reads its inputs at fixed addresses, called slots here. Capturing a pair of graphs for every block takes about
as long as five updates, which pays only if a shape recurs very often. So at first all blocks share one pair for each
shape, and each block's weights are copied into slots too, but for frozen experts, which are read in place. That costs
the GPU a little at every call, but the capture is over in a fraction of one update. Whether that is faster than
launching the kernels depends on the host, and hosts differ by more than a factor of two, so both ways are timed. They
give the same results. Nothing in a graph's memory outlasts its call, so all graphs share one pool.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_moe.compat.autograd import times_changed
from hf_moe.kernels.ops.copies import Copier
from hf_moe.kernels.runtime.layouts import conformed, layouts_of
from hf_moe.prepare.compiling.graphs import layout, seconds_of, side_stream, slots_like, watch_for_waits
from hf_moe.prepare.compiling.inputs import Places, Roles, at, with_values
from hf_moe.prepare.compiling.recomputation import LaunchedPasses, Passes
from hf_moe.prepare.compiling.split_graphs import SplitGraph, addresses_read_by_experts
from hf_moe.prepare.memory import free_bytes, unreserved_bytes

MOST_SHAPES = 64
"""No more shapes than this get graphs, since each keeps slots for a block's inputs and its outputs' gradients."""
HOST_TIME_OVER_LAUNCH_TIME = 1.5
"""Beside launching a block's kernels, the host spends this much on guards and autograd. A graph hides that time too."""
TIMINGS = 3
"""Of this many timings the least counts, since any one may be disturbed."""
PASSES_BEFORE_OWN_GRAPHS = 32
"""Where shapes vary, each block gets graphs of its own for a shape once so many passes have had that shape."""
MOST_SHAPES_WITH_OWN_GRAPHS = 8
POOL_IN_ACTIVATIONS = 48
"""A capture may take about so many times the block's input from the driver."""
SPARE_MEMORY_IN_ACTIVATIONS = 160
"""Graphs keep memory that nothing else can use. They are captured only while the GPU has this many times a block's
largest input so far free, beside the slots and gradients of its weights."""


class BlockGraphs:
    """The CUDA graphs of one compiled function, for all the blocks and shapes that it is called with.

    Attributes:
        shapes: The graphs for each layout of the inputs.
    """

    def __init__(self, launched: LaunchedPasses, roles: Roles) -> None:
        self.shapes: dict[tuple, _Shape] = {}
        self._launched, self._roles, self._device = launched, roles, roles.device
        self._can_be_captured: bool | None = None if roles.device.type == "cuda" else False
        self._host_seconds = 0.0  # What a block's two passes take the host without graphs.
        self._least_unshared_input = math.inf  # From this size on, shared graphs were found to be slower.
        self._in_place: Places = ()  # The frozen experts' weights, which shared graphs read where they lie.
        self._shared_weights: _SharedWeights | None = None
        self._pool: Any = None
        self._largest_captured_input = 0

    def for_call(self, inputs: Sequence[Any]) -> Passes | None:
        """Return graphs that serve a call with these `inputs`, capturing them if that pays, or else None."""
        if self._can_be_captured is False:
            return None
        if (shape := self.shapes.get(key := tuple(map(layout, at(inputs, self._roles.varying))))) is None:
            tensors = (value for value in inputs if isinstance(value, Tensor))
            if len(self.shapes) == MOST_SHAPES or any(tensor.device != self._device for tensor in tensors):
                return None
            shape = self.shapes[key] = _Shape(max(value.nbytes for value in at(inputs, self._roles.activations)))

        block = tuple(map(Tensor.data_ptr, at(inputs, self._roles.weights)))
        if block in shape.own:
            return shape.own[block]
        shape.passes[block] += 1
        if not shape.is_short_of_memory:
            try:
                self._capture_what_pays(shape, block, inputs)
            except torch.OutOfMemoryError:  # Without a graph the block takes no more than it did before.
                shape.is_short_of_memory = True
        is_aligned = not any(weight.data_ptr() % 16 for weight in at(inputs, self._in_place))  # as the kernels need
        return shape.own.get(block) or (shape.shared if is_aligned else None)

    def _capture_what_pays(self, shape: "_Shape", block: tuple[int, ...], inputs: Sequence[Any]) -> None:
        may_share = len(self.shapes) > 1 and shape.input_bytes < self._least_unshared_input
        if self._earns_own_graphs(shape, block) and self._prepare(shape, inputs):
            shape.own[block] = self._keep(self._capture(shape, inputs, _SharedWeights((), [], ())))
        elif shape.shared is None and may_share and self._prepare(shape, inputs):
            self._share_if_faster(shape, inputs)

    def _share_if_faster(self, shape: "_Shape", inputs: Sequence[Any]) -> None:
        """Capture graphs that serve every block, and keep them if they beat the host."""
        copied = tuple(place for place in self._roles.weights if place not in self._in_place)
        if self._shared_weights is None and not self._has_room(inputs, _bytes(at(inputs, copied))):
            self._least_unshared_input = shape.input_bytes
            return
        weights = self._shared_weights or _SharedWeights(copied, slots_like(at(inputs, copied)), self._in_place)
        graphed = self._capture(shape, inputs, weights)

        def run_both_passes() -> None:
            graphed.forward(inputs)
            graphed.backward(inputs, [None] * len(shape.d_outputs))
            torch.cuda.synchronize(self._device)

        with torch.random.fork_rng([self._device]):
            is_faster = any(seconds_of(run_both_passes, self._device) < self._host_seconds for _ in range(TIMINGS))
        if is_faster:
            shape.shared, self._shared_weights = self._keep(graphed), weights
        else:
            self._least_unshared_input = shape.input_bytes

    def _earns_own_graphs(self, shape: "_Shape", block: tuple[int, ...]) -> bool:
        if len(self.shapes) > 1 and self._in_place:  # Sharing then costs next to nothing, and far less memory.
            return False
        if shape.passes[block] < (2 if len(self.shapes) == 1 else PASSES_BEFORE_OWN_GRAPHS):
            return False
        return bool(shape.own) or sum(bool(other.own) for other in self.shapes.values()) < MOST_SHAPES_WITH_OWN_GRAPHS

    def _prepare(self, shape: "_Shape", inputs: Sequence[Any]) -> bool:
        """Give `shape` its slots, and run the block once in them. Returns whether it can be."""
        if shape.activations is not None:
            return True
        if not self._has_room(inputs):
            shape.is_short_of_memory = True
            return False
        slots = slots_like(activations := at(inputs, self._roles.activations))
        Copier(slots)(slots, activations)
        versions = [*map(times_changed, slots)]
        in_slots = with_values(inputs, self._roles.activations, slots)
        with torch.random.fork_rng([self._device]):
            d_outputs, shape.differentiable = self._rehearse(in_slots)
            if self._can_be_captured is None:
                # A graph cannot wait for the device, and what it wrote to a buffer would stay in that buffer's slot.
                self._can_be_captured = self._examine(in_slots) and [*map(times_changed, slots)] == versions
        if self._can_be_captured:
            shape.activations, shape.d_outputs = slots, d_outputs
        return self._can_be_captured

    def _examine(self, inputs: Sequence[Any]) -> bool:
        """Time the host, and find the weights that are read in place. Returns whether the block runs without a wait."""
        seconds = min(seconds_of(lambda: self._rehearse(inputs), self._device) for _ in range(TIMINGS))
        self._host_seconds = HOST_TIME_OVER_LAUNCH_TIME * seconds
        with side_stream(self._device), watch_for_waits() as waits:
            read = addresses_read_by_experts(lambda: self._rehearse(inputs))
        torch.cuda.empty_cache()  # No other stream could use the memory that this one has cached.
        stacks = (place for place in self._roles.weights if _is_frozen_stack(inputs[place]))
        self._in_place = tuple(place for place in stacks if inputs[place].data_ptr() in read)
        return not waits

    def _has_room(self, inputs: Sequence[Any], more_bytes: int = 0) -> bool:
        largest_input = max(shape.input_bytes for shape in self.shapes.values())
        gradients = _bytes([weight for weight in at(inputs, self._roles.weights) if weight.requires_grad])
        return free_bytes(self._device) >= SPARE_MEMORY_IN_ACTIVATIONS * largest_input + 2 * gradients + more_bytes

    def _rehearse(self, inputs: Sequence[Any]) -> tuple[list[Tensor], list[bool]]:
        """Run both passes. Returns zeros like the outputs' gradients, and which outputs are differentiable."""
        outputs, differentiable = self._launched.forward(inputs)
        d_outputs = [torch.zeros_like(output) for output, varies in zip(outputs, differentiable, strict=True) if varies]
        self._launched.backward(inputs, d_outputs)
        return d_outputs, differentiable

    def _capture(self, shape: "_Shape", inputs: Sequence[Any], weights: "_SharedWeights") -> "_GraphedPasses":
        # The allocator cannot give cached memory back during a capture, so it does that now if the pool may need it.
        is_largest = shape.input_bytes > self._largest_captured_input
        if is_largest and unreserved_bytes(self._device) < POOL_IN_ACTIVATIONS * shape.input_bytes:
            torch.cuda.empty_cache()
        self._largest_captured_input = max(self._largest_captured_input, shape.input_bytes)
        pool = self._pool or torch.cuda.graph_pool_handle()
        return _GraphedPasses(self._launched, self._roles, shape, inputs, weights, pool)

    def _keep(self, graphed: "_GraphedPasses") -> "_GraphedPasses":
        """Have later graphs use the pool of these. A pool in which no graph is alive cannot be used again."""
        self._pool = graphed.pool
        return graphed


class _SharedWeights(NamedTuple):
    """How a graph gets each call's weights: those at the places `copied` through `slots`, and others `in_place`."""

    copied: Places
    slots: list[Tensor]
    in_place: Places


class _Shape:
    """What is kept for one layout of the inputs. A block is known by the addresses of its weights."""

    d_outputs: list[Tensor]
    differentiable: list[bool]

    def __init__(self, input_bytes: int) -> None:
        self.input_bytes = input_bytes
        self.activations: list[Tensor] | None = None
        self.is_short_of_memory = False
        self.passes: Counter[tuple[int, ...]] = Counter()
        self.shared: _GraphedPasses | None = None
        self.own: dict[tuple[int, ...], _GraphedPasses] = {}


class _GraphedPasses:
    """`Passes` as CUDA graphs. Any weight that is not among the shared `weights` must be the same at every call."""

    def __init__(
        self,
        launched: LaunchedPasses,
        roles: Roles,
        shape: Any,
        inputs: Sequence[Any],
        weights: _SharedWeights,
        pool: Any,
    ) -> None:
        self.pool, self._differentiable = pool, shape.differentiable
        self._copied, self._in_place = roles.activations + weights.copied, weights.in_place
        self._slots, self._d_outputs = shape.activations + weights.slots, shape.d_outputs
        self._copy_for_forward, self._copy_for_backward = Copier(self._slots), Copier(self._slots + self._d_outputs)
        in_slots = with_values(inputs, self._copied, self._slots)
        graph = partial(SplitGraph, weights=at(inputs, self._in_place), device=roles.device, pool=pool)
        self._forward = graph(lambda: launched.forward(in_slots)[0])
        self._backward = graph(lambda: launched.backward(in_slots, self._d_outputs))

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        # These graphs were looked up by the inputs' layouts, so the copy need not check them.
        self._copy_for_forward.run(self._slots, at(inputs, self._copied))
        return self._forward(at(inputs, self._in_place)), self._differentiable

    def backward(self, inputs: Sequence[Any], d_outputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        # The caller has restored the inputs' layouts, but autograd may give gradients in any.
        sources = [*at(inputs, self._copied), *conformed(d_outputs, layouts_of(self._d_outputs))]
        self._copy_for_backward.run(self._slots + self._d_outputs, sources)
        return self._backward(at(inputs, self._in_place))


def _is_frozen_stack(weight: Tensor) -> bool:
    """Return whether `weight` is stacked by expert, and frozen. Only the experts' kernels read such a weight."""
    return weight.ndim == 3 and not weight.requires_grad


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
