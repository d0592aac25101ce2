"""The fused operations of a decoding step against their references."""

import os
import subprocess
import sys

import pytest
import torch

from hf_moe.kernels.decoding import NormForm, reference
from tests.helpers import relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 3e-3}


def check_programs(device, dtype):
    from hf_moe.kernels.decoding import programs

    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    def check(name, *arguments):
        ours, expected = (getattr(module, name)(*arguments) for module in (programs, reference))
        assert (ours.shape, ours.dtype) == (expected.shape, dtype), name
        assert relative_error(ours.float(), expected.float()) < TOLERANCE[dtype], name

    torch.manual_seed(0)
    check("rms_norm", random(3, 1, 2688), random(2688), 1e-6, NormForm(0.0, True))
    check("rms_norm", random(3, 1, 5, 256)[..., :128], random(128), 0.5, NormForm(1.0, False))
    check("rotate", random(3, 1, 5, 128).transpose(1, 2), random(3, 1, 128), random(3, 1, 128))
    check("rotate", random(3, 2, 1, 96), random(1, 1, 24), random(1, 1, 24))
    for rank, depth, width, factors in [(4, 4096, 2100, torch.float32), (12, 600, 100, dtype)]:
        a, b = random(rank, depth, dtype=factors) / depth**0.5, random(width, rank, dtype=factors)
        check("add_low_rank", random(3, 1, width), random(3, 1, depth), a, b, 0.5)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_match_their_references(dtype):
    check_programs("cuda", dtype)


@pytest.mark.slow
def test_the_kernels_match_their_references_in_tritons_interpreter():
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 120])
def test_the_kernels_compile_and_fit_the_shared_memory(capability):
    from hf_moe.kernels.decoding import programs
    from tests.kernels.triton_without_gpu import compiling_for

    x, angles = torch.zeros(1, 8192, dtype=torch.bfloat16), torch.zeros(1, 1, 256, dtype=torch.bfloat16)
    with compiling_for(capability):
        programs.rms_norm(x, x[0], 1e-6, NormForm(0.0, True))
        programs.rotate(x.view(1, 32, 1, 256), angles, angles)
        for rank in (4, 32):
            programs.add_low_rank(x, x, torch.zeros(rank, 8192), torch.zeros(8192, rank), 1.0)


if __name__ == "__main__":
    from tests.kernels.triton_without_gpu import mend_interpreter

    mend_interpreter()
    check_programs("cpu", torch.float32)
    check_programs("cpu", torch.float16)
