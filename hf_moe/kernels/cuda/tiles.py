"""Which tile each GEMM gets. The rules look at the widths alone, so a new token count never compiles anything."""

from typing import NamedTuple

from hf_moe.kernels.cuda.driver import ceil_div

BOX = 64


class Tile(NamedTuple):
    """128 rows by `pieces` boxes of 64 columns. With `slabs` 1, two warpgroups split a tile; with 2 they alternate."""

    slabs: int
    pieces: int


HOPPER = (Tile(1, 4), Tile(1, 3), Tile(1, 2), Tile(2, 3), Tile(2, 2))


def fitting(operation: str, parts: int) -> list[Tile]:
    """The Hopper tiles that an operation can use."""
    return [tile for tile in HOPPER if operation != "up" or tile.pieces % parts == 0]


def choose(backend: str, operation: str, n: int, depth: int, parts: int) -> Tile:
    """The tile for an operation with `parts` * `n` columns of sums, each over `depth` terms."""
    if backend == "sm80":
        return Tile(2, 2)
    if operation == "down_gradient":
        return Tile(2, 2)
    widths = (4, 2) if operation == "up" and parts == 2 else (4, 3, 2)
    boxes = ceil_div(n, BOX) * (parts if operation == "up" else 1)
    # A tile costs its boxes of B, wanted or not, and about half a box more for A and for starting and ending.
    return Tile(1, min(widths, key=lambda pieces: ceil_div(boxes, pieces) * (pieces + 0.5)))
