"""Lets the experts of a checkpointed block leave out the results that one of its two passes would throw away."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Flag, auto


class Results(Flag):
    """What the experts compute: their output, which takes the down-projection, and what their backward pass reads."""

    OUTPUT = auto()
    INTERMEDIATES = auto()
    ALL = OUTPUT | INTERMEDIATES


_wanted = ContextVar("wanted", default=Results.ALL)

wanted_results = _wanted.get


@contextmanager
def wanting(results: Results) -> Iterator[None]:
    """Have compiled experts inside compute only these `results`, and leave the others uninitialised."""
    before = _wanted.set(results)
    try:
        yield
    finally:
        _wanted.reset(before)
