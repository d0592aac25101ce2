"""The kernel of the cross-entropy against torch's own loss and autograd."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from hf_moe.kernels.loss import Scoring, replace_by_gradient
from tests.helpers import relative_error

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 4e-3}
CASES = [(50_257, 50_264, Scoring()), (1001, 1008, Scoring(1 / 6)), (40_000, 40_000, Scoring(1 / 30, 30.0))]


def check_kernel(device, dtype):
    torch.manual_seed(0)
    for classes, width, scoring in CASES:
        logits = (8 * torch.randn(5, width, device=device) + 20).to(dtype)
        logits[1, : classes // 2] = -torch.inf  # as under a bias that forbids some tokens
        target = torch.tensor([0, 0, classes - 1, -100, 17, logits[4, :classes].argmax()], device=device)[1:]
        exact = logits.double().requires_grad_()
        scores = scoring.scale * exact[:, :classes]
        scores = scores if scoring.cap is None else scoring.cap * scores.tanh()
        expected = functional.cross_entropy(scores, target, reduction="none")
        expected.sum().backward()

        losses = replace_by_gradient(logits, classes, target, -100, scoring)
        assert relative_error(losses, expected.detach()) < 1e-5
        assert relative_error(logits, exact.grad) < TOLERANCE[dtype]
        assert not losses[2] and not logits[2].any() and not logits[:, classes:].any()

    logits = torch.zeros(2, 64, device=device, dtype=dtype)
    logits[0, 5] = torch.nan
    losses = replace_by_gradient(logits, 64, torch.zeros(2, dtype=torch.int64, device=device), -100, Scoring())
    assert losses.isnan().tolist() == logits.isnan().all(1).tolist() == [True, False]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_the_kernel_gives_torchs_losses_and_gradient(dtype):
    check_kernel("cuda", dtype)


@pytest.mark.slow
def test_the_kernel_gives_them_in_tritons_interpreter():
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_the_kernel_compiles_for_other_cards(capability):
    from tests.kernels.triton_without_gpu import compiling_for

    with compiling_for(capability):
        for classes, width, scoring in CASES:
            logits, target = torch.zeros(1, width, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int64)
            replace_by_gradient(logits, classes, target, -100, scoring)


if __name__ == "__main__":
    check_kernel("cpu", torch.float32)
