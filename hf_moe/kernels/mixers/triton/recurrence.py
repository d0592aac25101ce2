"""Launching the kernels of linear attention. `forward` and `backward` take and return what those of `chunked` do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from hf_moe.kernels.mixers.chunked import CHUNK, join, strength_gradient, sums_from
from hf_moe.kernels.mixers.triton.backward import (
    hf_moe_read_backward,
    hf_moe_reader_gradient,
    hf_moe_scan_backward,
    hf_moe_writer_gradient,
)
from hf_moe.kernels.mixers.triton.forward import hf_moe_invert, hf_moe_read, hf_moe_scan
from hf_moe.kernels.mixers.triton.step import hf_moe_step
from hf_moe.kernels.mixers.triton.tiles import GATES, hf_moe_gates

SETTINGS: dict[Any, dict[str, int]] = {
    hf_moe_scan: {"BLOCK": 64, "STAGES": 2},
    hf_moe_read: {"BLOCK": 128},
    hf_moe_read_backward: {"BLOCK": 128},
    hf_moe_scan_backward: {"BLOCK": 64, "STAGES": 2},
    hf_moe_writer_gradient: {"BLOCK": 64, "num_stages": 1},
    hf_moe_reader_gradient: {"BLOCK": 64, "num_stages": 1},
}
"""For each kernel, the most columns that one program takes and its pipeline's depth, as timed on an H100."""
MOST_BUNDLED_HEADS = 8
"""One program sums the gradients of up to this many heads that share their keys. More would leave too few programs."""
SCAN_PROGRAMS = 1024
"""A scan cuts its rows into as many stretches as give it about this many programs. Whole rows would leave most of the
GPU idle, since all examples of a pass may lie in one."""


def forward(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor, delta_rule: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _, length, _, width = value.shape
    gates = _gates(log_decay, strength)
    tiles, sizes = gates.shape[:3], _sizes(key, value) | {"length": length}
    output, updates, last_state = torch.empty_like(value), torch.empty_like(value), torch.empty_like(state)
    states = value.new_empty(*tiles, *state.shape[2:])
    inverses = value.new_empty((*tiles, CHUNK, CHUNK) if delta_rule else 0)

    if delta_rule:
        hf_moe_invert[(tiles.numel(),)](key, gates, inverses, **sizes)
    scan = _over_stretches(hf_moe_scan, tiles, width, **sizes, DELTA_RULE=delta_rule)
    scan(key, value, gates, inverses, state, last_state, states, updates)
    _over_columns(hf_moe_read, tiles.numel(), width, **sizes)(query, key, gates, states, updates, output)
    return output, last_state, states, updates, inverses


def backward(
    grad_output: Tensor,
    grad_state: Tensor,
    query: Tensor,
    key: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    states: Tensor,
    updates: Tensor,
    inverses: Tensor,
    delta_rule: bool,
) -> tuple[Tensor, ...]:
    batch, length, heads, width = updates.shape
    groups, key_width = key.shape[2:]
    gates = _gates(log_decay, strength)
    tiles, sizes = gates.shape[:3], _sizes(key, updates) | {"length": length}
    grad_within, grad_value = torch.empty_like(updates), torch.empty_like(updates)
    grad_first_state, grad_states = torch.empty_like(grad_state), torch.empty_like(states)

    _over_columns(hf_moe_read_backward, tiles.numel(), width, **sizes)(query, key, gates, grad_output, grad_within)
    scan = _over_stretches(hf_moe_scan_backward, tiles, width, **sizes, DELTA_RULE=delta_rule)
    scan(query, key, gates, inverses, grad_output, grad_within, grad_state, grad_first_state, grad_states, grad_value)

    bundle = math.gcd(heads // groups, MOST_BUNDLED_HEADS)
    bundles, bundled_shape = tiles.numel() // bundle, (batch, length, groups, heads // groups // bundle, key_width)
    grad_query, grad_key = key.new_empty(bundled_shape), key.new_empty(bundled_shape)
    shares = _blocks(hf_moe_writer_gradient, key_width)
    writes, through_end = gates.new_empty(*tiles, shares, CHUNK), gates.new_empty(*tiles, shares)
    writer = _over_columns(hf_moe_writer_gradient, bundles, key_width, **sizes, BUNDLE=bundle, DELTA_RULE=delta_rule)
    writer(query, key, gates, states, updates, grad_output, grad_value, grad_states, grad_key, writes, through_end)

    def differentiate_reader(reader: Tensor, grad_read: Tensor, grad_reader: Tensor, is_key: bool) -> Tensor:
        reads = gates.new_empty(*tiles, _blocks(hf_moe_reader_gradient, key_width), CHUNK)
        launch = _over_columns(hf_moe_reader_gradient, bundles, key_width, **sizes, BUNDLE=bundle, READER_IS_KEY=is_key)
        launch(reader, key, gates, states, updates, grad_read, grad_reader, reads)
        return reads.sum(3)

    reads = differentiate_reader(query, grad_output, grad_query, is_key=False)
    if delta_rule:
        reads -= differentiate_reader(key, grad_value, grad_key, is_key=True)

    # A token's decay scales what is written before it and read from it on, in its chunk or beyond the chunk's end.
    writes = writes.sum(3)
    grad_log_decay = join(sums_from(reads - writes, -1) + through_end.sum(3, keepdim=True), length)
    grad_vectors = _sum_bundles(grad_query), _sum_bundles(grad_key), grad_value
    return *grad_vectors, grad_log_decay, strength_gradient(writes, strength), grad_first_state


def step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor, delta_rule: bool
) -> Tensor:
    """Return the output for one token, and update `state` in place."""
    inputs = [x.contiguous() for x in (query, key, value, log_decay, strength)]
    output, block = value.new_empty(value.shape), 32
    hf_moe_step[(value.numel() // block,)](
        *inputs, state, output, *state.stride(), **_sizes(key, value), DELTA_RULE=delta_rule, BLOCK=block
    )
    return output


def _over_stretches(scan: Any, tiles: torch.Size, width: int, **arguments: int) -> Callable[..., None]:
    """Return a launcher of a `scan` in one set of programs for each head and each stretch of each row."""
    rows, chunks, heads = tiles
    stretches = min(chunks, triton.cdiv(SCAN_PROGRAMS, rows * heads * _blocks(scan, width)))
    return _over_columns(scan, rows * heads, width, stretches, **arguments)


def _over_columns(kernel: Any, sets: int, width: int, stretches: int = 1, **arguments: int) -> Callable[..., None]:
    """Return a launcher of `kernel` in `sets` sets of programs, each of which shares out `width` columns."""
    blocks = _blocks(kernel, width)
    return partial(kernel[sets * blocks, stretches], **arguments, **SETTINGS[kernel] | {"BLOCK": width // blocks})


def _blocks(kernel: Any, width: int) -> int:
    return triton.cdiv(width, SETTINGS[kernel]["BLOCK"])


def _gates(log_decay: Tensor, strength: Tensor) -> Tensor:
    batch, length, heads = log_decay.shape
    gates = log_decay.new_empty(batch, triton.cdiv(length, CHUNK), heads, GATES.value, CHUNK)
    hf_moe_gates[(gates.shape[:3].numel(),)](log_decay, strength, gates, length, heads, num_warps=1)
    return gates


def _sizes(key: Tensor, value: Tensor) -> dict[str, int]:
    return {"H": value.shape[2], "G": key.shape[2], "K": key.shape[3], "V": value.shape[3]}


def _sum_bundles(gradient: Tensor) -> Tensor:
    return gradient.squeeze(3) if gradient.shape[3] == 1 else gradient.sum(3)
