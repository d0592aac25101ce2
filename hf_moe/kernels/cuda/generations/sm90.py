"""The kernels of csrc/gemm/sm90.cuh, for Hopper. The figures were measured on an H200, in complete layers."""

from hf_moe.kernels.cuda.generations.record import GemmKernel, Generation
from hf_moe.kernels.cuda.tiles import BOX, BOX_BYTES, COOPERATIVE_256, PINGPONG_128, PINGPONG_192, Problem, Tile
from hf_moe.kernels.runtime.driver import Geometry
from hf_moe.kernels.runtime.launch import ceil_div, instance

TILES = (COOPERATIVE_256, PINGPONG_192, PINGPONG_128)
_SHARED_BYTES = 28 * BOX_BYTES + 384  # see Pipeline in sm90_producer.cuh


def fitting_tiles(problem: Problem) -> tuple[Tile, ...]:
    """Return the tiles whose sums leave the operation enough registers."""
    if problem.quantized or problem.operation == "DownGradient":  # for decoding, or for the pre-activation
        return (PINGPONG_128,)
    return (COOPERATIVE_256, PINGPONG_128) if problem.operation == "Up" else TILES


def _costs(problem: Problem) -> dict[Tile, float]:
    """Return each tile's relative time for a box of results.

    A wider tile loads less, so it draws less power and runs at a higher clock. But while two warpgroups finish a tile
    that they share, the tensor cores stand idle, which shows when the sums are short. A Linear has next to nothing to
    finish, and stores its results during the next tile.
    """
    if problem.gathered:  # gathering takes the same time for a tile of any width
        return {COOPERATIVE_256: 1.2, PINGPONG_192: 1.22, PINGPONG_128: 1.4}
    widest = 0.96 if problem.operation == "Linear" else 0.93 + 330 / max(problem.depth, 1024)
    return {COOPERATIVE_256: widest, PINGPONG_192: 1.0, PINGPONG_128: 1.06}


def _tile(problem: Problem) -> Tile:
    boxes, costs = ceil_div(problem.n, BOX) * problem.parts, _costs(problem)
    return min(fitting_tiles(problem), key=lambda tile: ceil_div(boxes, tile.n_boxes) * tile.n_boxes * costs[tile])


def _kernel(operation: str, tile: Tile, shared_bytes: int) -> GemmKernel:
    geometry = Geometry(0, 384, shared_bytes=_SHARED_BYTES, cluster=2)
    return GemmKernel(instance("Sm90", operation, _SHARED_BYTES), geometry, 1)


def _gathers_dy(wide: int, hidden: int) -> bool:
    """A GEMM that gathers takes 10 to 30% longer than one fed by TMA, so the copy pays unless the GEMM is brief."""
    return wide < 1024


def _gathers_x(wide: int, hidden: int) -> bool:
    """The GEMMs that read x can take the widest tile, which loses least by gathering when the sums are long."""
    return _gathers_dy(wide, hidden) or wide <= min(hidden, 2048)


def _sums_bias(hidden: int) -> bool:
    """The bias's sums need full tiles, and in each column of tiles a warpgroup for every box across."""
    return not hidden % (2 * BOX) and hidden // BOX >= max(tile.m_boxes * tile.n_boxes for tile in TILES)


SM90 = Generation(
    name="sm90",
    runs_on=lambda capability: capability == (9, 0),
    features="wgmma and TMA",
    header="gemm/sm90.cuh",
    tensor_maps=True,
    tile=_tile,
    kernel=_kernel,
    gathers_x=_gathers_x,
    gathers_dy=_gathers_dy,
    decodes=lambda rows, num_experts: rows <= 384 * num_experts,  # with more, many tiles would decode the same weights
    sums_bias=_sums_bias,
    runs_dense_lora=lambda width: width >= 2048,  # narrower results have too few tiles to fill the GPU
)
