import pytest
import torch

from hf_moe import use_kernels
from hf_moe.kernels.cuda import tiles
from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.runtime import routine
from tests.kernels.cases import change_hopper

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("sm90", "sm90-large", "sm80")]


@pytest.fixture(params=ON_GPU)
def gpu(request):
    """The CUDA device, once on each family of kernels."""
    yield from _on(request.param)


@pytest.fixture(params=["cpu", *ON_GPU])
def anywhere(request):
    """The CPU, and then as `gpu`."""
    yield from ["cpu"] if request.param == "cpu" else _on(request.param)


def _on(name):
    backend, _, large = name.partition("-")
    if not GENERATIONS[backend].runs_on(torch.cuda.get_device_capability()):
        pytest.skip("needs a Hopper GPU")
    # Leave NaN in the memory that the allocator hands out next, so that a result that was never written shows.
    junk = [torch.full((size,), torch.nan, device="cuda") for size in [2**17] * 16 + [2**25]]
    del junk
    with use_kernels(backend), pytest.MonkeyPatch.context() as patch:
        if large:  # as large experts are run
            patch.setattr(tiles, "splits", lambda *_: 1)
            change_hopper(patch, **dict.fromkeys(["gathers_x", "gathers_dy", "decodes"], lambda *_: False))
        patch.setattr(routine, "_cache", {})
        yield "cuda"
