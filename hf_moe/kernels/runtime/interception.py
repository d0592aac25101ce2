"""Lets the caller of a block decide how the fused experts' programs are launched, as one that captures a graph must."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from hf_moe.kernels.runtime.program import Program

Interceptor = Callable[[Program, tuple[int, ...]], None]
"""Takes a program and the addresses of its tensors, in place of `Program.run`."""

_current: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)

current_interceptor = _current.get


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Inside, compiled experts hand their programs to `interceptor`. Backward passes stay on this thread for that."""
    before = _current.set(interceptor)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _current.reset(before)
