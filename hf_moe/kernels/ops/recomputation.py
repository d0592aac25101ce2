"""A forward pass that is run again for backward's sake need not finish."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_wanted = ContextVar("wanted", default=True)

wants_output = _wanted.get


@contextmanager
def output_wanted(wanted: bool) -> Iterator[None]:
    """If it is not, compiled experts work out only what they save, and their output holds any numbers."""
    before = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(before)
