"""CUDA graphs that leave out the experts' launches, so that they serve any block without a copy of its experts.

A graph fixes every address, but the experts' kernels take theirs at each launch. So a pass is captured in pieces, with
those launches between them. Their activations lie in the graphs' memory, and only the weights' addresses change. Their
workspace, which is most of a block's memory, is allocated at each launch, so the graphs do not hold on to it.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_moe.compat.compiler import allocator, unowned
from hf_moe.kernels.ops.copies import Copier
from hf_moe.kernels.runtime.interception import Launch, intercepting
from hf_moe.prepare.compiling.graphs import begin_capture, side_stream
from hf_moe.prepare.compiling.inputs import at, with_values


def addresses_read_by_experts(function: Callable[[], object]) -> set[int]:
    """Run `function`, and return the addresses that every launch of the fused experts in it was given."""
    seen: list[set[int]] = []

    def note_and_run(launch: Launch, addresses: Sequence[int]) -> None:
        seen.append(set(addresses))
        launch(addresses)

    with intercepting(note_and_run):
        function()
    return set.intersection(*seen) if seen else set()


class SplitGraph:
    """What `function` launches, for any weights like `weights`. Without such weights it is one graph.

    Its results are copied out at once, so other graphs of its `pool` may then use their memory.
    """

    def __init__(
        self, function: Callable[[], Sequence[Any]], weights: Sequence[Tensor], device: torch.device, pool: Any
    ) -> None:
        self._places = {weight.data_ptr(): place for place, weight in enumerate(weights)}
        self._steps: list[Callable[[Sequence[int]], None]] = []
        self._pool = pool
        with side_stream(device), intercepting(self._meet_launch):
            self._piece = begin_capture(pool)
            try:
                results = [_dense(result) if _is_on_gpu(result) else result for result in function()]
            finally:
                self._end_piece()
        self._on_gpu = tuple(place for place, result in enumerate(results) if _is_on_gpu(result))
        self._in_pool = [*map(unowned, at(results, self._on_gpu))]
        self._other_results = with_values(results, self._on_gpu, [None] * len(self._on_gpu))
        self._allocate, self._copy = allocator(self._in_pool, device), Copier(self._in_pool)

    def __call__(self, weights: Sequence[Tensor]) -> list[Any]:
        addresses = [weight.data_ptr() for weight in weights]
        for step in self._steps:
            step(addresses)
        self._copy.run(copies := self._allocate(), self._in_pool)
        others = [result.clone() if isinstance(result, Tensor) else result for result in self._other_results]
        return with_values(others, self._on_gpu, copies)

    def _meet_launch(self, launch: Launch, addresses: Sequence[int]) -> None:
        if not self._places:
            launch(addresses)
            return
        self._end_piece()
        self._steps.append(partial(_launch_on_weights, launch, addresses, [*map(self._places.get, addresses)]))
        self._piece = begin_capture(self._pool)

    def _end_piece(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Nothing need lie between two launches.
            self._piece.capture_end()
        self._steps.append(partial(_launch_piece, self._piece))


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _dense(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy without gaps and overlaps, which autograd can take as a weight's gradient as it is."""
    return tensor if torch.empty_like(tensor, device="meta").stride() == tensor.stride() else tensor.clone()


def _launch_piece(piece: torch.cuda.CUDAGraph, _weights: Sequence[int]) -> None:
    piece.replay()


def _launch_on_weights(
    launch: Launch, captured: Sequence[int], places: list[int | None], weights: Sequence[int]
) -> None:
    """Make the `launch` on its `captured` addresses, but on `weights[place]` wherever there is a place."""
    launch([old if place is None else weights[place] for old, place in zip(captured, places, strict=True)])
