"""The GEMMs give the same bits when the GPU interrupts them, as it does between processes that share it."""

import pytest
import torch
from torch import distributed

from hf_moe.kernels.cuda.generations import GENERATIONS
from tests.kernels.cases import interleaved, make
from tests.ranks import run_ranks

PROCESSES = 4


def gathering_experts():
    """A gathering warp must not take a stage before a stalled consumer has released it. Short sums test that most."""
    for name, generation in GENERATIONS.items():
        GENERATIONS[name] = generation._replace(gathers_x=lambda *_: True, gathers_dy=lambda *_: True)
    hidden = 128 if distributed.get_rank() % 2 else 584
    return make("cuda", torch.bfloat16, tokens=12345, hidden=hidden, inner=1096, experts=5, gated=False, bias=True)


def decoding_experts():
    """TMA must not overwrite a saved box before its loads are done. NVFP4 on ragged tiles is where that has shown."""
    sizes = {"tokens": 2048, "hidden": 2880, "inner": 2880, "experts": 32, "k": 4}
    case = make("cuda", torch.bfloat16, **sizes, activation=interleaved, bias=True)
    case.index = (torch.randn(2048, 32, device="cuda") + 2 * torch.randn(32, device="cuda")).topk(4).indices
    return case.quantize("nvfp4").adapt().freeze("up_bias", "down_bias")


def count_differing_runs(make_case, runs):
    case = make_case()
    first, differing = case.run(), torch.zeros((), dtype=torch.int64, device="cuda")
    distributed.barrier()
    for _ in range(runs):
        differing += torch.stack([(value != first[name]).any() for name, value in case.run().items()]).any()
    return differing.item()


@pytest.mark.gpu
@pytest.mark.parametrize(("make_case", "runs"), [(gathering_experts, 200), (decoding_experts, 600)])
def test_processes_that_share_a_gpu_repeat_their_results(make_case, runs):
    assert run_ranks(PROCESSES, count_differing_runs, make_case, runs, device="cuda") == [0] * PROCESSES
