"""Lets the caller of a block decide how the fused experts are launched, as one that captures a graph must."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

Launch = Callable[[Sequence[int]], None]
"""Queues a routine's kernels for the tensors at these addresses."""
Interceptor = Callable[[Launch, Sequence[int]], None]
"""Is given a launch and its addresses, and makes it or keeps it for later."""

_current: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)

current_interceptor = _current.get


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Inside, compiled experts hand their launches to `interceptor`. Backward passes stay on this thread for that."""
    before = _current.set(interceptor)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _current.reset(before)
