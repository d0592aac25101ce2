"""CUDA graphs, and the fixed memory through which values enter and leave them."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_WAIT = "called a synchronizing"


def layout(value: Any) -> Any:
    """Return what a CUDA graph fixes of an input: everything but a tensor's contents."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    return value


def slots_like(examples: Sequence[Tensor]) -> list[Tensor]:
    """Return new tensors with the layouts of the `examples`, for a graph to read. A `Copier` fills them."""
    return [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device, requires_grad=t.requires_grad)
        for t in examples
    ]


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Run on the stream on which graphs are captured. Code must have run there once, so that libraries are set up."""
    main, side = torch.cuda.current_stream(device), _stream(device)
    side.wait_stream(main)
    # Autocast's cached casts would outlive the graph's memory, or be missing from it.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
        main.wait_stream(side)


@contextmanager
def watch_for_waits() -> Iterator[list[str]]:
    """Yield a list that afterwards names each line at which the host waited for the GPU, which no graph can hold."""
    waits: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", message=f".*{_WAIT}")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [f"{warning.filename}:{warning.lineno}" for warning in caught if _WAIT in str(warning.message)]


def seconds_of(function: Callable[[], object], device: torch.device) -> float:
    """Return the time that the host spends in `function`, once the GPU has finished all earlier work."""
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def begin_capture(pool: Any = None) -> torch.cuda.CUDAGraph:
    """Return a graph that now captures the current stream. `torch.cuda.graph` would first collect garbage, slowly."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # A data loader's thread may pin memory meanwhile.
    return graph


def capture(function: Callable[[], object], device: torch.device, pool: Any = None) -> torch.cuda.CUDAGraph:
    """Return the graph of what `function` launches."""
    with side_stream(device):
        graph = begin_capture(pool)
        try:
            function()
        finally:
            graph.capture_end()
    return graph


_stream = cache(torch.cuda.Stream)
