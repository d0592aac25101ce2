"""`Copier` gives what a copy of each tensor would, and writes nowhere else."""

import pytest
import torch

from hf_moe.kernels.ops.copies import Copier
from hf_moe.prepare.compiling.graphs import slots_like

pytestmark = pytest.mark.sanitize


def random(*shape, device, dtype=torch.float32):
    return torch.randint(1, 100, shape, device=device).to(dtype)


def test_tensors_of_every_layout_are_copied(device):
    sources = [
        random(300, 70, device=device).T.requires_grad_(),
        random(device=device),
        random(0, 5, device=device),
        random(1, 9, device=device, dtype=torch.int64).expand(4, 9),
        random(50, 40, device=device, dtype=torch.bfloat16)[3:, 1:20],
        random(40_001, device=device) > 50,
        random(40_001, device=device, dtype=torch.uint8)[1:],
    ]
    sources += [random(size, device=device, dtype=torch.uint8) for size in range(16_360, 16_420)]  # several launches
    Copier(targets := slots_like(sources))(targets, sources)
    torch.testing.assert_close(targets, sources, rtol=0, atol=0)


def test_a_source_may_be_absent_or_laid_out_otherwise(device):
    targets = [random(70, 301, device=device) for _ in range(3)]
    sources = [None, random(301, 70, device=device).T, random(1, 1, device=device).expand(70, 301)]
    Copier(targets)(targets, sources)
    torch.testing.assert_close(targets, [torch.zeros_like(targets[0]), *sources[1:]], rtol=0, atol=0)


@pytest.mark.parametrize("start", [16, 21])
def test_the_memory_around_a_target_is_left_alone(device, start):
    memory, source = random(50_000, device=device, dtype=torch.uint8), random(33_003, device=device, dtype=torch.uint8)
    expected = memory.slice_scatter(source, 0, start, start + len(source))
    Copier([source])([memory[start : start + len(source)]], [source])
    assert memory.equal(expected)
