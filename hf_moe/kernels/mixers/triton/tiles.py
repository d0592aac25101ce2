"""How the kernels of linear attention find their data. `chunked` gives the mathematics.

A tile is one head's part of one chunk. Tiles are numbered in the order (B, N, H), and states, inverses and gates are
stored tile by tile. Queries, keys, values and their gradients are contiguous (B, L, G or H, width): one row for each
token and head. Products take 16-bit operands and keep their sums in float32.

No kernel transposes a product's result to use it in another product. It computes the transposed product instead, from
operands that it has loaded, since Triton has been reported to miscompile the former on Hopper from 3.4 on.
"""

import triton
import triton.language as tl

from hf_moe.kernels.mixers import chunked

CHUNK = tl.constexpr(chunked.CHUNK)

# A tile's gates are these vectors of CHUNK float32 values.
TOTAL_LOG_DECAY = tl.constexpr(0)  # summed from the chunk's start, without the restarts
RESTARTS = tl.constexpr(1)  # counted from the chunk's start
FROM_START = tl.constexpr(2)
TO_END = tl.constexpr(3)
STRENGTH = tl.constexpr(4)
GATES = tl.constexpr(5)

SEARCHED_AT_ONCE = tl.constexpr(128)  # chunks, in the search for a restart


@triton.jit(do_not_specialize=["length"])
def hf_moe_gates(log_decay: tl.tensor, strength: tl.tensor, gates: tl.tensor, length: int, H: tl.constexpr) -> None:
    """Fill one tile's `gates` from `log_decay` and `strength` (B, L, H). Past a row's end, nothing decays or writes."""
    tile = tl.program_id(0).to(tl.int64)
    tokens, present = chunk_tokens(tile // H, length)
    steps = tl.load(log_decay + tokens * H + tile % H, mask=present, other=0.0)
    is_restart = steps == -float("inf")
    total, restarts = tl.cumsum(tl.where(is_restart, 0.0, steps), 0), tl.cumsum(is_restart.to(tl.float32), 0)
    last_total = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0))

    own = gates + tile * GATES * CHUNK + tl.arange(0, CHUNK)
    tl.store(own + TOTAL_LOG_DECAY * CHUNK, total)
    tl.store(own + RESTARTS * CHUNK, restarts)
    tl.store(own + FROM_START * CHUNK, tl.where(restarts == 0, tl.exp(total), 0.0))
    tl.store(own + TO_END * CHUNK, tl.where(restarts == tl.max(restarts), tl.exp(last_total - total), 0.0))
    tl.store(own + STRENGTH * CHUNK, tl.load(strength + tokens * H + tile % H, mask=present, other=0.0))


@triton.jit
def gate(gates: tl.tensor, tile: tl.tensor, which: tl.constexpr) -> tl.tensor:
    return tl.load(gates + (tile * GATES + which) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def decay_across(gates: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.load(gates + (tile * GATES + FROM_START) * CHUNK + CHUNK - 1)


@triton.jit
def decay_between(gates: tl.tensor, tile: tl.tensor, DIAGONAL: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Return the decay from each column's token to each row's, or the transpose. Without `DIAGONAL` that is 0."""
    total, restarts, index = gate(gates, tile, TOTAL_LOG_DECAY), gate(gates, tile, RESTARTS), tl.arange(0, CHUNK)
    distance, log_decay = index[:, None] - index[None, :], total[:, None] - total[None, :]
    if TRANSPOSED:
        distance, log_decay = -distance, -log_decay
    is_visible = (distance >= (0 if DIAGONAL else 1)) & (restarts[:, None] == restarts[None, :])
    return tl.exp(tl.where(is_visible, log_decay, -float("inf")))


@triton.jit
def program_and_columns(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Consecutive programs share out `WIDTH` columns. Return the number of this one's set, and its own columns."""
    program, blocks = tl.program_id(0), WIDTH // BLOCK
    return (program // blocks).to(tl.int64), program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def stretch_of_row(
    gates: tl.tensor, row: tl.tensor, head: tl.tensor, chunks: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and the last chunk of this program's stretch of a row. The grid's second axis counts stretches.

    No state passes through a chunk that holds a restart, and no gradient. So a row can be cut there, and its stretches
    scanned side by side. The row is divided evenly, and each cut then moves on to the next such chunk. That chunk lies
    in both stretches. A program whose two cuts meet has nothing to do.
    """
    stretch, even_length = tl.program_id(1), tl.cdiv(chunks, tl.num_programs(1))
    first = tl.where(stretch == 0, 0, _next_restart(gates, row, head, stretch * even_length, chunks, H))
    return first, _next_restart(gates, row, head, (stretch + 1) * even_length, chunks, H)


@triton.jit
def _next_restart(
    gates: tl.tensor, row: tl.tensor, head: tl.tensor, start: tl.tensor, chunks: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """Return the first chunk from `start` on that holds a restart, or else the last of the row's `chunks`."""
    found = chunks - 1
    for offset in range(start, chunks, SEARCHED_AT_ONCE):
        candidates = offset + tl.arange(0, SEARCHED_AT_ONCE)
        tiles = (row * chunks + candidates) * H + head
        restarts = tl.load(gates + (tiles * GATES + RESTARTS) * CHUNK + CHUNK - 1, mask=candidates < chunks, other=0.0)
        found = tl.minimum(found, tl.min(tl.where(restarts > 0, candidates, found)))
    return found


@triton.jit
def chunk_tokens(chunk: tl.tensor, length: int) -> tuple[tl.tensor, tl.tensor]:
    """Return the numbers of a chunk's tokens in the whole batch, and which of them lie before the row's end."""
    chunks = tl.cdiv(length, CHUNK)
    return row_tokens(chunk // chunks, (chunk % chunks).to(tl.int32), length)


@triton.jit
def row_tokens(row: tl.tensor, chunk_in_row: tl.tensor, length: int) -> tuple[tl.tensor, tl.tensor]:
    positions = chunk_in_row * CHUNK + tl.arange(0, CHUNK)
    return row * length + positions, positions < length


@triton.jit
def block_of(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the addresses of these rows and columns of a matrix that has `WIDTH` columns."""
    return matrix + rows[:, None] * WIDTH + columns[None, :]


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, present: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(block_of(matrix, rows, columns, WIDTH), mask=present[:, None], other=0.0)


@triton.jit
def store_rows(
    matrix: tl.tensor, rows: tl.tensor, present: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    tl.store(block_of(matrix, rows, columns, WIDTH), values, mask=present[:, None])


@triton.jit
def load_transposed(
    matrix: tl.tensor, rows: tl.tensor, present: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix + rows[None, :] * WIDTH + columns[:, None], mask=present[None, :], other=0.0)


@triton.jit
def store_transposed(
    matrix: tl.tensor, rows: tl.tensor, present: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    tl.store(matrix + rows[None, :] * WIDTH + columns[:, None], values, mask=present[None, :])


@triton.jit
def inverse_of(inverses: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return block_of(inverses + tile * CHUNK * CHUNK, tl.arange(0, CHUNK), tl.arange(0, CHUNK), CHUNK)
