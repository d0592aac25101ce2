"""The forward kernels of linear attention, in the order in which they run. `tiles` describes their arguments."""

import triton
import triton.language as tl

from hf_moe.kernels.mixers.triton.tiles import (
    CHUNK,
    FROM_START,
    STRENGTH,
    TO_END,
    block_of,
    chunk_tokens,
    decay_across,
    decay_between,
    gate,
    inverse_of,
    load_rows,
    load_transposed,
    program_and_columns,
    row_tokens,
    store_rows,
    store_transposed,
    stretch_of_row,
)


@triton.jit(do_not_specialize=["length"])
def hf_moe_invert(
    key: tl.tensor,
    gates: tl.tensor,
    inverses: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Invert one tile's I + A, where A holds the overlaps of each key with those before it.

    The inverse of the diagonal blocks doubles in size at each step, as [[P, 0], [C, Q]] has [[P', 0], [-Q' C P', Q']].
    That is as stable as forward substitution. No entry is far above 1, so float16's extra digits come free.
    """
    tile = tl.program_id(0).to(tl.int64)
    tokens, present = chunk_tokens(tile // H, length)
    keys = load_rows(key, tokens * G + tile % H // (H // G), present, tl.arange(0, K), K)
    decay = decay_between(gates, tile, DIAGONAL=False, TRANSPOSED=False)
    overlaps = (tl.dot(keys, tl.trans(keys)) * decay * gate(gates, tile, STRENGTH)[:, None]).to(tl.float16)

    # An entry lies in the corner C of a block of twice some size if its row and column first differ in that size's bit.
    differing_bits = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -overlaps, 0.0)).to(tl.float16)
    tl.static_assert(CHUNK == 2**6)
    for bit in tl.static_range(1, 6):
        corners = tl.where(differing_bits >> bit == 1, overlaps, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, corners).to(tl.float16), inverse).to(tl.float16)
    tl.store(inverse_of(inverses, tile), inverse.to(tl.float32))


@triton.jit(do_not_specialize=["length"])
def hf_moe_scan(
    key: tl.tensor,
    value: tl.tensor,
    gates: tl.tensor,
    inverses: tl.tensor,
    first_state: tl.tensor,
    last_state: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Carry `BLOCK` rows of one head's state along a stretch. Store each chunk's updates, and the state entering it.

    The chunk at a cut gives the later stretch its state, and is stored by the earlier one.

    Updates are computed transposed, so that each result is the next product's left operand and stays in registers.
    """
    row_and_head, columns = program_and_columns(V, BLOCK)
    row, head, chunks, whole_key = row_and_head // H, row_and_head % H, tl.cdiv(length, CHUNK), tl.arange(0, K)
    first, last = stretch_of_row(gates, row, head, chunks, H)
    opens_row, closes_row = first == 0, last == chunks - 1
    if first == last and not opens_row:
        return
    own_block = block_of(row_and_head * V * K, columns, whole_key, K)
    state = tl.load(first_state + own_block, mask=opens_row, other=0.0)
    for chunk in tl.range(first, last + 1, num_stages=STAGES):
        tile, is_own = (row * chunks + chunk) * H + head, opens_row | (chunk > first)
        tokens, present = row_tokens(row, chunk, length)
        keys = load_rows(key, tokens * G + head // (H // G), present, whole_key, K)
        written = load_transposed(value, tokens * H + head, present, columns, V).to(tl.float32)
        rounded_state = state.to(keys.dtype)
        tl.store(block_of(states + tile * V * K, columns, whole_key, K), rounded_state, mask=is_own)

        if DELTA_RULE:
            written -= tl.dot(rounded_state, tl.trans(keys)) * gate(gates, tile, FROM_START)[None, :]
        written *= gate(gates, tile, STRENGTH)[None, :]
        if DELTA_RULE:
            written = tl.dot(written.to(keys.dtype), tl.trans(tl.load(inverse_of(inverses, tile))))
        store_transposed(updates, tokens * H + head, present & is_own, columns, V, written)

        written *= gate(gates, tile, TO_END)[None, :]
        state = tl.dot(written.to(keys.dtype), keys, state * decay_across(gates, tile))
    tl.store(last_state + own_block, state, mask=closes_row)


@triton.jit(do_not_specialize=["length"])
def hf_moe_read(
    query: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    output: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `BLOCK` columns of one tile's output, from the state that enters the chunk and the chunk's updates."""
    tile, columns = program_and_columns(V, BLOCK)
    head, whole_key = tile % H, tl.arange(0, K)
    tokens, present = chunk_tokens(tile // H, length)
    queries = load_rows(query, tokens * G + head // (H // G), present, whole_key, K)
    keys = load_rows(key, tokens * G + head // (H // G), present, whole_key, K)
    state = tl.load(block_of(states + tile * V * K, columns, whole_key, K))
    written = load_rows(updates, tokens * H + head, present, columns, V)

    scores = tl.dot(queries, tl.trans(keys)) * decay_between(gates, tile, DIAGONAL=True, TRANSPOSED=False)
    scores = scores.to(keys.dtype)
    from_state = tl.dot(queries, tl.trans(state)) * gate(gates, tile, FROM_START)[:, None]
    store_rows(output, tokens * H + head, present, columns, V, tl.dot(scores, written, from_state))
