"""How each GEMM is cut up and fed. Tiles depend on the widths alone, so a new token count seldom compiles anything."""

from typing import NamedTuple

from hf_moe.kernels.runtime.launch import ceil_div

BOX = 64


class Tile(NamedTuple):
    """128 rows by `n_boxes` of 64 columns. With `m_boxes` 1 two warpgroups cooperate on it; with 2 they ping-pong.

    On packed weights each holds its `m_boxes` of a tile with 256 rows.
    """

    m_boxes: int
    n_boxes: int


COOPERATIVE_256, PINGPONG_192, PINGPONG_128 = HOPPER = (Tile(1, 4), Tile(2, 3), Tile(2, 2))
THIN = Tile(2, 1)


def gathers(backend: str, wide: int, hidden: int, *, is_x: bool) -> bool:
    """Whether GEMMs should gather x or dy, for an up-projection (`wide`, `hidden`), or have it copied first.

    On Hopper a gathering GEMM takes 10 to 30% longer than one fed by TMA, so the copy pays unless the GEMM is brief.
    Those of x can take the widest tile, which on long sums loses least.
    """
    return backend == "sm80" or wide < 1024 or (is_x and wide <= min(hidden, 2048))


def decodes(backend: str, rows: int, num_experts: int) -> bool:
    """Whether GEMMs should decode packed weights as they read them, or have them expanded first."""
    return backend == "sm90" and rows <= 256 * num_experts


def sums_bias(backend: str, hidden: int) -> bool:
    """Whether the GEMM of the up-projection's gradient can make its bias's too. It needs whole tiles, and in each
    column a warpgroup for every box across."""
    return backend == "sm90" and not hidden % (2 * BOX) and hidden // BOX >= max(m * n for m, n in HOPPER)


def splits(num_experts: int, m: int, n: int) -> int:
    """Into how many runs of rows to cut a weight gradient (E, m, n), so that a small one still fills a large GPU."""
    count = num_experts * ceil_div(m, 2 * BOX) * ceil_div(n, 2 * BOX)
    return min(256 // count, 8) if count <= 64 else 1


def fitting(operation: str, packed: bool) -> tuple[Tile, ...]:
    """The Hopper tiles that can hold an operation."""
    if packed or operation == "DownGradient":  # the other registers go to decoding, or to the pre-activation
        return (PINGPONG_128,)
    return (COOPERATIVE_256, PINGPONG_128) if operation == "Up" else HOPPER


def choose(backend: str, operation: str, gathered: bool, packed: bool, n: int, depth: int, parts: int) -> Tile:
    """The tile for an operation with `parts` * `n` columns of sums, each over `depth` terms, or 0 if that varies."""
    if n <= BOX and operation in ("Linear", "WeightGradient") and not packed:
        return THIN
    if backend == "sm80":
        return PINGPONG_128
    # Time for each box of results, as measured on an H200 in whole layers. A wider tile loads less, so it draws less
    # power and runs at a higher clock. Cooperating idles the tensor cores in the epilogue, which short sums show. But a
    # Linear has next to none, and stores during the next tile.
    widest = 0.96 if operation == "Linear" else 0.93 + 330 / max(depth, 1024)
    costs = {COOPERATIVE_256: widest, PINGPONG_192: 1.0, PINGPONG_128: 1.06}
    if gathered:  # which costs the same for a tile of any width
        costs = {COOPERATIVE_256: 1.2, PINGPONG_192: 1.22, PINGPONG_128: 1.4}
    boxes = ceil_div(n, BOX) * parts
    return min(fitting(operation, packed), key=lambda tile: ceil_div(boxes, tile.n_boxes) * tile.n_boxes * costs[tile])
