"""The record that holds all that the launchers know about a generation of GPUs."""

from collections.abc import Callable
from typing import NamedTuple

from hf_moe.kernels.cuda.tiles import Problem, Tile
from hf_moe.kernels.runtime.driver import Geometry


class GemmKernel(NamedTuple):
    """A kernel that runs one GEMM operation, and how to launch it."""

    instance: str
    """The C++ type."""
    geometry: Geometry
    """Its number of blocks is filled in later, from the number of tiles."""
    tiles_across: int
    """How many tiles one block computes side by side."""


class Generation(NamedTuple):
    """A family of GEMM kernels, with the rules that were measured for it."""

    name: str
    """What `use_kernels` calls it."""
    runs_on: Callable[[tuple[int, int]], bool]
    """Whether a GPU of this compute capability can run it."""
    features: str
    """What such a GPU has, as `hf-moe doctor` says it."""
    header: str
    """The file in csrc/ that defines its kernel."""
    tensor_maps: bool
    """Whether the kernel moves matrices by TMA, and so needs a tensor map for each."""
    tile: Callable[[Problem], Tile]
    """Chooses the fastest tile for a GEMM."""
    kernel: Callable[[str, Tile, int], GemmKernel]
    """Takes an operation's C++ type, its tile, and the bytes of shared memory that a block may use on this GPU."""
    gathers_x: Callable[[int, int], bool]
    """Whether GEMMs should gather the rows of x themselves, given the up-projection's (out, in) widths. Otherwise the
    rows are first copied into sorted order."""
    gathers_dy: Callable[[int, int], bool]
    """The same for the output's gradient. It may be true only where `gathers_x` is."""
    decodes: Callable[[int, int], bool]
    """Whether GEMMs should decode quantized weights as they read them, given the numbers of rows and of experts.
    Otherwise the weights are first dequantized into memory."""
    sums_bias: Callable[[int], bool]
    """Whether the GEMM that computes the up-projection's gradient also computes its bias's, given the hidden size."""
    runs_dense_lora: Callable[[int], bool]
    """Whether a dense layer with LoRA should take this GEMM rather than cuBLAS, given the width of its result."""
