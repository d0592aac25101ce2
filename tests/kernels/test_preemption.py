"""The GEMMs give the same bits when the GPU interrupts them, as it does between processes that share it."""

import pytest
import torch
from torch import distributed

from hf_moe.kernels.cuda.generations import GENERATIONS
from tests.kernels.cases import interleaved, make
from tests.ranks import run_ranks

PROCESSES = 4
REPEATS = 25
ROUNDS_OF_GATHERING = 8
"""The processes wait for each other before each round, so that their runs keep overlapping."""
ROUTINGS = 60


def gathering_experts():
    """A gathering warp must not take a stage before a stalled consumer has released it. Short sums test that most."""
    for name, generation in GENERATIONS.items():
        GENERATIONS[name] = generation._replace(gathers_x=lambda *_: True, gathers_dy=lambda *_: True)
    hidden = 128 if distributed.get_rank() % 2 else 584
    case = make("cuda", torch.bfloat16, tokens=12345, hidden=hidden, inner=1096, experts=5, gated=False, bias=True)
    return [case] * ROUNDS_OF_GATHERING


def decoding_experts():
    """TMA must not overwrite a saved box before its loads are done. That shows on NVFP4, for only some routings."""
    tokens, experts, k = 2048, 64, 4
    sizes = {"tokens": tokens, "hidden": 320, "inner": 2880, "experts": experts, "k": k}
    case = make("cuda", torch.bfloat16, **sizes, activation=interleaved, bias=True)
    case = case.quantize("nvfp4").adapt().freeze("up_bias", "down_bias")
    torch.manual_seed(distributed.get_rank())
    for _ in range(ROUTINGS):
        scores = torch.randn(tokens, experts, device="cuda") + 2 * torch.randn(experts, device="cuda")
        case.index = scores.topk(k).indices
        yield case


def count_differing_runs(make_cases):
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for case in make_cases():
        first = case.run()
        distributed.barrier()
        for _ in range(REPEATS):
            differing += torch.stack([(value != first[name]).any() for name, value in case.run().items()]).any()
    return differing.item()


@pytest.mark.gpu
@pytest.mark.parametrize("make_cases", [gathering_experts, decoding_experts])
def test_processes_that_share_a_gpu_repeat_their_results(make_cases):
    assert run_ranks(PROCESSES, count_differing_runs, make_cases, device="cuda") == [0] * PROCESSES
