"""Rounding sizes, so that few different ones occur. Each new size costs the host a plan or a CUDA graph."""


def round_up(number: int, unit: int) -> int:
    """Return the least multiple of `unit` that is at least `number`."""
    return -(-number // unit) * unit


def power_of_two_within(number: int) -> int:
    """Return the greatest power of two that is at most `number`, or else 1."""
    return 1 << max(number.bit_length() - 1, 0)
