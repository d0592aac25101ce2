"""The backward kernels of linear attention, in the order in which they run. `tiles` describes their arguments.

The decays' gradient is a difference of what tokens read and write, most of which cancels. So the kernels for readers
and writers round each pair's score in the same way, and take those sums before they round anything else.
"""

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
def hf_moe_read_backward(
    query: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    grad_output: tl.tensor,
    grad_within: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `BLOCK` columns of the gradient that one tile's updates get from the outputs of their own chunk."""
    tile, columns = program_and_columns(V, BLOCK)
    head, whole_key = tile % H, tl.arange(0, K)
    tokens, present = chunk_tokens(tile // H, length)
    queries = load_rows(query, tokens * G + head // (H // G), present, whole_key, K)
    keys = load_rows(key, tokens * G + head // (H // G), present, whole_key, K)
    grad = load_rows(grad_output, tokens * H + head, present, columns, V)

    scores = tl.dot(keys, tl.trans(queries)) * decay_between(gates, tile, DIAGONAL=True, TRANSPOSED=True)
    store_rows(grad_within, tokens * H + head, present, columns, V, tl.dot(scores.to(keys.dtype), grad))


@triton.jit(do_not_specialize=["length"])
def hf_moe_scan_backward(
    query: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    inverses: tl.tensor,
    grad_output: tl.tensor,
    grad_within: tl.tensor,
    grad_last_state: tl.tensor,
    grad_first_state: tl.tensor,
    grad_states: tl.tensor,
    grad_value: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Carry `BLOCK` rows of the gradient of one head's state back along a stretch, transposed as in `hf_moe_scan`.

    Store the values' gradient, and that of the state that leaves each chunk. The chunk at a cut gives the earlier
    stretch its gradient, and is stored by the later one.
    """
    row_and_head, columns = program_and_columns(V, BLOCK)
    row, head, chunks, whole_key = row_and_head // H, row_and_head % H, tl.cdiv(length, CHUNK), tl.arange(0, K)
    first, last = stretch_of_row(gates, row, head, chunks, H)
    opens_row, closes_row = first == 0, last == chunks - 1
    if first == last and not opens_row:
        return
    own_block = block_of(row_and_head * V * K, columns, whole_key, K)
    grad_state = tl.load(grad_last_state + own_block, mask=closes_row, other=0.0)
    for done in tl.range(last + 1 - first, num_stages=STAGES):
        chunk = last - done
        tile, is_own = (row * chunks + chunk) * H + head, closes_row | (chunk < last)
        tokens, present = row_tokens(row, chunk, length)
        queries = load_rows(query, tokens * G + head // (H // G), present, whole_key, K)
        keys = load_rows(key, tokens * G + head // (H // G), present, whole_key, K)
        grad_read = load_transposed(grad_output, tokens * H + head, present, columns, V)
        grad_written = load_transposed(grad_within, tokens * H + head, present, columns, V).to(tl.float32)
        rounded_grad_state = grad_state.to(keys.dtype)
        tl.store(block_of(grad_states + tile * V * K, columns, whole_key, K), rounded_grad_state, mask=is_own)

        grad_written += tl.dot(rounded_grad_state, tl.trans(keys)) * gate(gates, tile, TO_END)[None, :]
        if DELTA_RULE:
            grad_written = tl.dot(grad_written.to(keys.dtype), tl.load(inverse_of(inverses, tile)))
        grad_written *= gate(gates, tile, STRENGTH)[None, :]
        store_transposed(grad_value, tokens * H + head, present & is_own, columns, V, grad_written)

        from_start = gate(gates, tile, FROM_START)[None, :]
        grad_state = tl.dot((grad_read * from_start).to(keys.dtype), queries, grad_state * decay_across(gates, tile))
        if DELTA_RULE:
            grad_state = tl.dot((grad_written * -from_start).to(keys.dtype), keys, grad_state)
    tl.store(grad_first_state + own_block, grad_state, mask=opens_row)


@triton.jit(do_not_specialize=["length"])
def hf_moe_writer_gradient(
    query: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    grad_output: tl.tensor,
    grad_value: tl.tensor,
    grad_states: tl.tensor,
    grad_key: tl.tensor,
    writes: tl.tensor,
    through_end: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    BUNDLE: tl.constexpr,
) -> None:
    """Compute `BLOCK` columns of the gradient that a chunk's keys get for what they write to `BUNDLE` heads.

    `grad_key` is (B, L, H / BUNDLE, K). The other two results hold these columns' share of a factor's gradient:
    `writes` (B, N, H, K / BLOCK, CHUNK) for a factor on all that a token writes, and `through_end` (B, N, H, K / BLOCK)
    for one on the state that leaves the chunk.
    """
    bundle, columns = program_and_columns(K, BLOCK)
    tokens, present = chunk_tokens(bundle * BUNDLE // H, length)
    group, whole_value = bundle * BUNDLE % H // (H // G), tl.arange(0, V)
    queries = load_rows(query, tokens * G + group, present, columns, K)
    keys = load_rows(key, tokens * G + group, present, columns, K)
    total = tl.zeros((CHUNK, BLOCK), tl.float32)
    for member in range(BUNDLE):
        tile = bundle * BUNDLE + member
        share, rows = tile * (K // BLOCK) + tl.program_id(0) % (K // BLOCK), tokens * H + tile % H
        written = load_rows(updates, rows, present, whole_value, V)
        state = tl.load(block_of(states + tile * V * K, whole_value, columns, K))
        grad_state = tl.load(block_of(grad_states + tile * V * K, whole_value, columns, K))

        grad = tl.dot(written, grad_state) * gate(gates, tile, TO_END)[:, None]
        kept = tl.sum(state.to(tl.float32) * grad_state.to(tl.float32)) * decay_across(gates, tile)
        tl.store(through_end + share, kept + tl.sum(grad * keys))

        decay = decay_between(gates, tile, DIAGONAL=True, TRANSPOSED=True)
        grad_scores = tl.dot(written, tl.trans(load_rows(grad_output, rows, present, whole_value, V))) * decay
        grad = tl.dot(grad_scores.to(keys.dtype), queries, grad)
        if DELTA_RULE:
            is_later = tl.arange(0, CHUNK)[:, None] < tl.arange(0, CHUNK)[None, :]
            grad_overlaps = tl.dot(written, tl.trans(load_rows(grad_value, rows, present, whole_value, V))) * decay
            grad = tl.dot(tl.where(is_later, -grad_overlaps, 0.0).to(keys.dtype), keys, grad)
        tl.store(writes + share * CHUNK + tl.arange(0, CHUNK), tl.sum(grad * keys, 1))
        total += grad
    store_rows(grad_key, tokens * (H // BUNDLE) + bundle % (H // BUNDLE), present, columns, K, total)


@triton.jit(do_not_specialize=["length"])
def hf_moe_reader_gradient(
    reader: tl.tensor,
    key: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    grad_read: tl.tensor,
    grad_reader: tl.tensor,
    reads: tl.tensor,
    length: int,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    READER_IS_KEY: tl.constexpr,
    BLOCK: tl.constexpr,
    BUNDLE: tl.constexpr,
) -> None:
    """Compute `BLOCK` columns of the gradient that a chunk's queries or keys get for what they read of `BUNDLE` heads.

    For queries, `grad_read` is the output's gradient. A key reads before it writes, and what it reads is subtracted
    from its value: so `grad_read` is the values' gradient, and the result is subtracted from `grad_reader`.
    `grad_reader` and `reads` are the counterparts of `grad_key` and `writes` in `hf_moe_writer_gradient`.
    """
    bundle, columns = program_and_columns(K, BLOCK)
    tokens, present = chunk_tokens(bundle * BUNDLE // H, length)
    group, whole_value = bundle * BUNDLE % H // (H // G), tl.arange(0, V)
    readers = load_rows(reader, tokens * G + group, present, columns, K)
    keys = load_rows(key, tokens * G + group, present, columns, K)
    total = tl.zeros((CHUNK, BLOCK), tl.float32)
    for member in range(BUNDLE):
        tile = bundle * BUNDLE + member
        share, rows = tile * (K // BLOCK) + tl.program_id(0) % (K // BLOCK), tokens * H + tile % H
        written = load_rows(updates, rows, present, whole_value, V)
        grad_result = load_rows(grad_read, rows, present, whole_value, V)
        state = tl.load(block_of(states + tile * V * K, whole_value, columns, K))

        decay = decay_between(gates, tile, DIAGONAL=not READER_IS_KEY, TRANSPOSED=False)
        grad_scores = (tl.dot(grad_result, tl.trans(written)) * decay).to(keys.dtype)
        grad = tl.dot(grad_scores, keys, tl.dot(grad_result, state) * gate(gates, tile, FROM_START)[:, None])
        tl.store(reads + share * CHUNK + tl.arange(0, CHUNK), tl.sum(grad * readers, 1))
        total += grad

    own_rows = tokens * (H // BUNDLE) + bundle % (H // BUNDLE)
    if READER_IS_KEY:
        total = load_rows(grad_reader, own_rows, present, columns, K) - total
    store_rows(grad_reader, own_rows, present, columns, K, total)
