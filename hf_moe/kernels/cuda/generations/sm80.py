"""The kernels of csrc/gemm/sm80.cuh, for any NVIDIA GPU from Ampere on."""

from hf_moe.kernels.cuda.generations.record import GemmKernel, Generation
from hf_moe.kernels.cuda.tiles import BOX_BYTES, PINGPONG_128, Tile
from hf_moe.kernels.runtime.driver import Geometry
from hf_moe.kernels.runtime.launch import instance

_MOST_STAGES = 4


def _kernel(operation: str, tile: Tile, shared_bytes: int) -> GemmKernel:
    """One block fills a multiprocessor, with as many stages as fit there. Its two halves take neighbouring tiles."""
    stage_bytes = (2 + 2 * tile.n_boxes) * BOX_BYTES
    stages = min(shared_bytes // stage_bytes, _MOST_STAGES)
    return GemmKernel(instance("Sm80", operation, stages), Geometry(0, shared_bytes=stages * stage_bytes), 2)


SM80 = Generation(
    name="sm80",
    runs_on=lambda capability: capability >= (8, 0),
    features="mma.sync and cp.async, but no wgmma",
    header="gemm/sm80.cuh",
    tensor_maps=False,
    tile=lambda problem: PINGPONG_128,
    kernel=_kernel,
    gathers_x=lambda wide, hidden: True,  # every load is a cp.async, so gathering costs nothing more
    gathers_dy=lambda wide, hidden: True,
    decodes=lambda rows, num_experts: False,
    sums_bias=lambda hidden: False,
    runs_dense_lora=lambda width: False,
)
