"""How each GEMM is cut up and fed. The rules look at the widths alone, so a new token count never compiles anything."""

from typing import NamedTuple

from hf_moe.kernels.cuda.launch import ceil_div

BOX = 64


class Tile(NamedTuple):
    """128 rows by `pieces` boxes of 64 columns. With `slabs` 1, two warpgroups split a tile; with 2 they alternate."""

    slabs: int
    pieces: int


SPLIT_256, ALTERNATE_192, ALTERNATE_128 = HOPPER = (Tile(1, 4), Tile(2, 3), Tile(2, 2))


def gathers(backend: str, wide: int) -> bool:
    """Whether GEMMs should gather their rows, for experts whose up-projection is this wide, or have them copied first.

    On Hopper a gathering GEMM takes 10 to 30% longer than one fed by TMA, so the copy pays unless the GEMM is brief.
    """
    return backend == "sm80" or wide < 1024


def splits(num_experts: int, m: int, n: int) -> int:
    """Into how many runs of rows to cut a weight gradient (E, m, n), so that a small one still fills a large GPU."""
    count = num_experts * ceil_div(m, 2 * BOX) * ceil_div(n, 2 * BOX)
    return min(256 // count, 8) if count <= 64 else 1


def fitting(operation: str, parts: int) -> tuple[Tile, ...]:
    """The Hopper tiles that can hold an operation."""
    if operation == "down_gradient":  # which needs the other registers for the pre-activation
        return (ALTERNATE_128,)
    return tuple(tile for tile in HOPPER if tile.pieces % parts == 0)


def choose(backend: str, operation: str, gathered: bool, n: int, depth: int, parts: int) -> Tile:
    """The tile for an operation with `parts` * `n` columns of sums, each over `depth` terms, or 0 if that varies."""
    if backend == "sm80":
        return ALTERNATE_128
    # Time for each box of results, as measured on an H200 in whole layers. A wider tile loads less, so it draws less
    # power and runs at a higher clock. A split one idles the tensor cores as it finishes, which short sums cannot hide.
    costs = {SPLIT_256: 1.04 if depth >= 2048 else 1.15, ALTERNATE_192: 1.0, ALTERNATE_128: 1.06}
    if gathered:  # which costs the same for a tile of any width
        costs = {SPLIT_256: 1.2, ALTERNATE_192: 1.22, ALTERNATE_128: 1.4}
    boxes = ceil_div(n, BOX) * parts
    return min(fitting(operation, parts), key=lambda tile: ceil_div(boxes, tile.pieces) * tile.pieces * costs[tile])
