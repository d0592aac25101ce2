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
from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_moe.compat.autograd import times_changed
from hf_moe.prepare.compiling.graphs import Slots, layout, seconds_of, side_stream, watch_for_waits
from hf_moe.prepare.compiling.recomputation import LaunchedPasses, Passes, device_of
from hf_moe.prepare.compiling.split_graphs import SplitGraph, addresses_read_by_experts
from hf_moe.prepare.memory import free_bytes

MOST_SHAPES = 64
"""No more shapes than this get graphs, since each keeps slots for a block's inputs and its outputs' gradients."""
HOST_TIME_OVER_LAUNCH_TIME = 1.5
"""Beside launching a block's kernels, the host spends this much on guards and autograd. A graph hides that time too."""
TIMINGS = 3
"""Of this many timings the least counts, since any one may be disturbed."""
PASSES_BEFORE_OWN_GRAPHS = 32
"""Where shapes vary, each block gets graphs of its own for a shape once so many passes have had that shape."""
MOST_SHAPES_WITH_OWN_GRAPHS = 8
SPARE_MEMORY_IN_ACTIVATIONS = 160
"""Graphs keep memory that nothing else can use. They are captured only while the GPU has this many times a block's
largest input so far free, beside the slots and gradients of its weights."""


class BlockGraphs:
    """The CUDA graphs of one compiled function, for all the blocks and shapes that it is called with.

    Attributes:
        shapes: The graphs for each layout of the inputs.
    """

    def __init__(self, launched: LaunchedPasses) -> None:
        self.shapes: dict[tuple, _Shape] = {}
        self._launched = launched
        self._can_be_captured: bool | None = None
        self._host_seconds = 0.0  # What a block's two passes take the host without graphs.
        self._in_place: frozenset[int] = frozenset()  # The places, among the inputs, of weights that need no slot.
        self._least_unshared_input = math.inf  # From this size on, shared graphs were found to be slower.
        self._weight_slots: dict[tuple, Slots] = {}
        self._pools: dict[torch.device, Any] = {}

    def for_call(self, inputs: Sequence[Any]) -> Passes | None:
        """Return graphs that serve a call with these `inputs`, capturing them if that pays, or else None."""
        if self._can_be_captured is False:
            return None
        if (shape := self.shapes.get(key := tuple(map(layout, inputs)))) is None:
            devices = {value.device for value in inputs if isinstance(value, Tensor)}
            if len(self.shapes) == MOST_SHAPES or len(devices) > 1 or devices.pop().type != "cuda":
                return None
            shape = self.shapes[key] = _Shape(max(value.nbytes for value in _activations(inputs)))

        block = tuple(weight.data_ptr() for weight in _weights(inputs))
        if any(inputs[place].data_ptr() % 16 for place in self._in_place):  # The kernels would need an aligned copy.
            return None
        if block in shape.own:
            return shape.own[block]
        shape.passes[block] += 1
        if self._earns_own_graphs(shape, block) and self._prepare(shape, inputs):
            shape.own[block] = self._keep(self._capture(shape, inputs, weights=None))
            return shape.own[block]
        may_share = len(self.shapes) > 1 and shape.input_bytes < self._least_unshared_input
        if shape.shared is None and may_share and self._prepare(shape, inputs):
            self._share_if_faster(shape, inputs)
        return shape.shared

    def _share_if_faster(self, shape: "_Shape", inputs: Sequence[Any]) -> None:
        """Capture graphs that serve every block, and keep them if they beat the host."""
        copied = _weights(inputs, but=self._in_place)
        if (key := tuple(map(layout, copied))) not in self._weight_slots and not self._has_room(inputs, _bytes(copied)):
            self._least_unshared_input = shape.input_bytes
            return
        weights = self._weight_slots.get(key) or Slots(copied)
        graphed, device = self._capture(shape, inputs, weights), device_of(inputs)

        def run_both_passes() -> None:
            graphed.forward(inputs)
            graphed.backward(inputs, shape.d_outputs.tensors)
            torch.cuda.synchronize(device)

        with torch.random.fork_rng([device]):
            is_faster = any(seconds_of(run_both_passes, device) < self._host_seconds for _ in range(TIMINGS))
        if is_faster:
            shape.shared, self._weight_slots[key] = self._keep(graphed), weights
        else:
            self._least_unshared_input = shape.input_bytes

    def _earns_own_graphs(self, shape: "_Shape", block: tuple[int, ...]) -> bool:
        if shape.passes[block] < (2 if len(self.shapes) == 1 else PASSES_BEFORE_OWN_GRAPHS):
            return False
        return bool(shape.own) or sum(bool(other.own) for other in self.shapes.values()) < MOST_SHAPES_WITH_OWN_GRAPHS

    def _prepare(self, shape: "_Shape", inputs: Sequence[Any]) -> bool:
        """Give `shape` its slots, and run the block once where it will be captured. Returns whether it can be."""
        if shape.activations is not None:
            return True
        device, activations = device_of(inputs), _activations(inputs)
        if shape.is_short_of_memory or not self._has_room(inputs):
            shape.is_short_of_memory = True
            return False

        slots = Slots(activations)
        slots.fill(activations)
        versions, in_slots = (
            [*map(times_changed, slots.tensors)],
            _placed(inputs, zip(activations, slots.tensors, strict=True)),
        )
        with side_stream(device), torch.random.fork_rng([device]):
            d_outputs, shape.differentiable = self._rehearse(in_slots)
            if self._can_be_captured is None:  # The first run may have waited for a kernel to be tuned.
                with watch_for_waits() as waits:
                    read = addresses_read_by_experts(lambda: self._rehearse(in_slots))
                self._in_place = frozenset(
                    place for place, value in enumerate(inputs) if _is_frozen_stack_at(value, read)
                )
                # A graph cannot wait for the device, and what it wrote to a buffer would stay in that buffer's slot.
                self._can_be_captured = not waits and [*map(times_changed, slots.tensors)] == versions
                launch_seconds = min(seconds_of(lambda: self._rehearse(in_slots), device) for _ in range(TIMINGS))
                self._host_seconds = HOST_TIME_OVER_LAUNCH_TIME * launch_seconds
        if self._can_be_captured:
            shape.activations, shape.d_outputs = slots, Slots(d_outputs)
        return self._can_be_captured

    def _has_room(self, inputs: Sequence[Any], more_bytes: int = 0) -> bool:
        largest_input = max(shape.input_bytes for shape in self.shapes.values())
        gradients = _bytes([weight for weight in _weights(inputs) if weight.requires_grad])
        return free_bytes(device_of(inputs)) >= SPARE_MEMORY_IN_ACTIVATIONS * largest_input + 2 * gradients + more_bytes

    def _rehearse(self, inputs: Sequence[Any]) -> tuple[list[Tensor], list[bool]]:
        """Run both passes. Returns zeros like the outputs' gradients, and which outputs are differentiable."""
        outputs, differentiable = self._launched.forward(inputs)
        d_outputs = [torch.zeros_like(output) for output, varies in zip(outputs, differentiable, strict=True) if varies]
        self._launched.backward(inputs, d_outputs)
        return d_outputs, differentiable

    def _capture(self, shape: "_Shape", inputs: Sequence[Any], weights: Slots | None) -> "_GraphedPasses":
        pool = self._pools.get(device_of(inputs)) or torch.cuda.graph_pool_handle()
        in_place = frozenset() if weights is None else self._in_place
        return _GraphedPasses(self._launched, shape, inputs, weights, in_place, pool)

    def _keep(self, graphed: "_GraphedPasses") -> "_GraphedPasses":
        """Have later graphs use the pool of these. A pool in which no graph is alive cannot be used again."""
        self._pools[graphed.device] = graphed.pool
        return graphed


class _Shape:
    """What is kept for one layout of the inputs. A block is known by the addresses of its weights."""

    d_outputs: Slots
    differentiable: list[bool]

    def __init__(self, input_bytes: int) -> None:
        self.input_bytes = input_bytes
        self.activations: Slots | None = None
        self.is_short_of_memory = False
        self.passes: Counter[tuple[int, ...]] = Counter()
        self.shared: _GraphedPasses | None = None
        self.own: dict[tuple[int, ...], _GraphedPasses] = {}


class _GraphedPasses:
    """`Passes` as CUDA graphs. With slots for the `weights` they serve any block, and else only this one.

    `in_place` has the places, among the inputs, of the weights that have no slot and may yet differ at each call.
    """

    def __init__(
        self,
        launched: LaunchedPasses,
        shape: Any,
        inputs: Sequence[Any],
        weights: Slots | None,
        in_place: frozenset[int],
        pool: Any,
    ) -> None:
        self._activations, self._weights, self._in_place = shape.activations, weights, in_place
        self._d_outputs, self._differentiable = shape.d_outputs, shape.differentiable
        self.device, self.pool = device_of(inputs), pool
        slots = [*shape.activations.tensors, *(() if weights is None else weights.tensors)]
        in_slots = _placed(inputs, zip([*_activations(inputs), *self._copied(inputs)], slots, strict=True))
        graph = partial(SplitGraph, weights=self._read_in_place(inputs), device=self.device, pool=pool)
        self._forward = graph(lambda: launched.forward(in_slots)[0])
        self._backward = graph(lambda: launched.backward(in_slots, shape.d_outputs.tensors))

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        self._fill(inputs)
        return self._forward(self._read_in_place(inputs)), self._differentiable

    def backward(self, inputs: Sequence[Any], d_outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._fill(inputs)
        self._d_outputs.fill(d_outputs)
        return self._backward(self._read_in_place(inputs))

    def _fill(self, inputs: Sequence[Any]) -> None:
        self._activations.fill(_activations(inputs))
        if self._weights is not None:
            self._weights.fill(self._copied(inputs))

    def _copied(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [] if self._weights is None else _weights(inputs, but=self._in_place)

    def _read_in_place(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [inputs[place] for place in self._in_place]


def _placed(inputs: Sequence[Any], slots: Iterable[tuple[Tensor, Tensor]]) -> list[Any]:
    """Return `inputs` with each tensor that is paired with a slot replaced by it."""
    by_identity = {id(value): slot for value, slot in slots}
    return [by_identity.get(id(value), value) for value in inputs]


def _is_frozen_stack_at(value: object, addresses: set[int]) -> bool:
    """Return whether `value` is a frozen, stacked weight at one of these `addresses`. Only the experts read those."""
    return (
        isinstance(value, nn.Parameter)
        and not value.requires_grad
        and value.ndim == 3
        and value.data_ptr() in addresses
    )


def _weights(inputs: Sequence[Any], but: Container[int] = ()) -> list[Tensor]:
    return [value for place, value in enumerate(inputs) if isinstance(value, nn.Parameter) and place not in but]


def _activations(inputs: Sequence[Any]) -> list[Tensor]:
    return [value for value in inputs if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)]


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
