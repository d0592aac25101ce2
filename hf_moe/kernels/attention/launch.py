"""The tile sizes of the attention kernels, and their launches. Importing this imports Triton."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from hf_moe.kernels.attention import programs
from hf_moe.kernels.runtime import driver


class Problem(NamedTuple):
    """The arguments that all three kernels begin with. The tensors are contiguous."""

    query: Tensor
    key: Tensor
    value: Tensor
    spans: Tensor
    seed: Tensor | None
    scale: float
    window: int
    dropout: float


class Tiles(NamedTuple):
    """A program owns `own` tokens, as queries or as keys, and meets the tokens of the other kind `other` at a time."""

    own: int
    other: int
    warps: int
    stages: int


class KernelTiles(NamedTuple):
    forward: Tiles
    query_gradient: Tiles
    key_gradient: Tiles


# The tables go by the bytes of one head of one token, rounded up to a power of two.
ROOMY_TILES = {
    128: KernelTiles(Tiles(128, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    256: KernelTiles(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2)),
    512: KernelTiles(Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 8, 2)),
    1024: KernelTiles(Tiles(64, 32, 8, 2), Tiles(64, 32, 8, 1), Tiles(32, 32, 8, 2)),
}
"""The tiles for a GPU with `ROOMY_SHARED_BYTES` of shared memory, as Hopper and the B200 have."""
HOPPER_TILES = ROOMY_TILES | {512: KernelTiles(Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 3), Tiles(64, 64, 8, 2))}
"""On an H200 these larger tiles save a quarter of the backward pass. A B200 would need too much shared memory."""
COMPACT_TILES = {
    128: KernelTiles(Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2)),
    256: KernelTiles(Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 2)),
    512: KernelTiles(Tiles(32, 32, 4, 1), Tiles(32, 16, 4, 1), Tiles(16, 32, 4, 1)),
    1024: KernelTiles(Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
}
"""The tiles for any other GPU, which fit the 99 KiB of an RTX card. float32 takes them too, having no tensor cores."""
ROOMY_SHARED_BYTES = 227 * 1024


def forward(problem: Problem, sinks: Tensor | None, output: Tensor, logsumexp: Tensor) -> None:
    """Fill `output` and `logsumexp`."""
    _launch(programs.hf_moe_forward, _tiles(problem).forward, problem, sinks, output, logsumexp)


def backward(
    problem: Problem,
    output: Tensor,
    logsumexp: Tensor,
    d_output: Tensor,
    output_dots: Tensor,
    d_query: Tensor,
    d_key: Tensor,
    d_value: Tensor,
) -> None:
    """Fill the last four tensors. The first kernel writes `output_dots`, and the second reads them."""
    tiles, shared = _tiles(problem), (logsumexp, d_output, output_dots)
    _launch(programs.hf_moe_query_gradient, tiles.query_gradient, problem, *shared, output, d_query)
    _launch(programs.hf_moe_key_gradient, tiles.key_gradient, problem, *shared, d_key, d_value)


def constants(problem: Problem, tiles: Tiles) -> dict[str, Any]:
    """Return the arguments for which a kernel is compiled."""
    (_, heads, width), (_, key_heads, value_width) = problem.query.shape, problem.value.shape
    sizes = {"N": heads, "M": key_heads, "D": width, "V": value_width, "OWN": tiles.own, "OTHER": tiles.other}
    return sizes | {"D_TILE": _tile_width(width), "V_TILE": _tile_width(value_width)}


def table_for(capability: tuple[int, int], shared_bytes: int) -> dict[int, KernelTiles]:
    """Return the tiles for 16-bit heads on a GPU whose programs may have `shared_bytes` of shared memory."""
    if shared_bytes < ROOMY_SHARED_BYTES:
        return COMPACT_TILES
    return HOPPER_TILES if capability == (9, 0) else ROOMY_TILES


def _launch(kernel: Any, tiles: Tiles, problem: Problem, *tensors: Tensor | None) -> None:
    tokens, heads, _ = problem.query.shape
    with torch.cuda.device_of(problem.query):
        kernel[triton.cdiv(tokens, tiles.own), heads](
            *problem, *tensors, tokens, **constants(problem, tiles), num_warps=tiles.warps, num_stages=tiles.stages
        )


def _tiles(problem: Problem) -> KernelTiles:
    query, value = problem.query, problem.value
    table = COMPACT_TILES
    if query.is_cuda and query.itemsize == 2:
        gpu = driver.gpu(query.device.index)
        table = table_for(gpu.capability, gpu.shared_bytes)
    return table[max(128, _tile_width(max(query.shape[2], value.shape[2])) * query.itemsize)]


def _tile_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())
