"""Sharded training on the kernels. Two gloo ranks can share one card; NCCL needs a card for each rank."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from hf_moe import Schedule
from hf_moe.kernels.runtime import driver, launch
from tests.ranks import run_ranks
from tests.sharded import ADAMW, NO_ROUTER_LOSS, OVERLAPPED, SGD, Run, assert_close, local

ON_GPU = {"use_cpu": False}
EVERY_EXPERT = NO_ROUTER_LOSS | {"top_k": 8}  # so that rounding to 16 bits changes no token's choice
# Each run, and how close to one process it must come.
PRECISIONS = {
    "float32": (Run(arguments=SGD | ON_GPU), (1e-5, "absolute")),
    "adamw": (Run(arguments=ADAMW | ON_GPU), (1e-3, "relative")),
    "bf16": (Run(moe=EVERY_EXPERT, arguments=SGD | ON_GPU | {"bf16": True}), (0.05, "relative")),
    "fp16": (Run(moe=EVERY_EXPERT, arguments=SGD | ON_GPU | {"fp16": True}), (0.01, "relative")),
}
SCHEDULES = {"plain": None, "smart": Schedule(group_size=1), "shadowing": OVERLAPPED}


def train(run, folder):
    """The run's results, with the names of our kernels that it launched."""
    launched, prepare = set(), driver.Gpu.prepare

    def spy(gpu, source, *rest):
        launched.add(source.name)
        return prepare(gpu, source, *rest)

    with mock.patch.object(driver.Gpu, "prepare", spy), mock.patch.object(launch, "_remembered", {}):
        return run.train(folder) | {"kernels": launched}


def train_each(runs, folder):
    results = {}
    for number, (name, run) in enumerate(runs.items()):
        try:
            results[name] = train(run, folder / str(number))
        except Exception:  # the runs share their processes, and one should not fail the others' tests
            results[name] = {"error": traceback.format_exc()}
    return results


def check(ranks, expected, shards, limit):
    for result in (*ranks, expected):
        assert "error" not in result, result["error"]
    assert_close(ranks, expected, shards, *limit)
    products = {name for name in expected["kernels"] if "_sm" in name or "_general_" in name}
    assert products and all(products <= rank["kernels"] for rank in ranks)


def on_cuda(ranks, backend, runs, folder):
    return run_ranks(ranks, train_each, runs, folder, backend=backend, device="cuda")


@pytest.fixture(scope="module")
def one_card(tmp_path_factory):
    """The results of one NCCL rank, plain and sharded, and of two gloo ranks. Starting them takes most of the time."""
    runs = {precision: run for precision, (run, _) in PRECISIONS.items()}
    alone = {(precision, size): run.on(size) for precision, run in runs.items() for size in (None, 1)}
    shared = {
        (precision, name): replace(run.on(2, schedule), save=False)
        for precision, run in runs.items()
        for name, schedule in SCHEDULES.items()
    }
    with ThreadPoolExecutor() as pool:
        nccl = pool.submit(on_cuda, 1, "nccl", alone, tmp_path_factory.mktemp("nccl"))
        gloo = pool.submit(on_cuda, 2, "gloo", shared, tmp_path_factory.mktemp("gloo"))
    return nccl.result()[0], gloo


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_two_gloo_ranks_on_one_card_train_as_one_process_does(precision, schedule, one_card):
    alone, gloo = one_card
    check([rank[precision, schedule] for rank in gloo.result()], alone[precision, None], 2, PRECISIONS[precision][1])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nccl_starts_at_world_size_one(precision, one_card):
    alone, _ = one_card
    check([alone[precision, 1]], alone[precision, None], 1, PRECISIONS[precision][1])


def resume(folder):
    """The weights after three steps, and after resuming from the second."""
    run = Run(arguments=ADAMW | ON_GPU | {"bf16": True, "save_strategy": "steps", "save_steps": 2}).on(2)
    unbroken, resumed = run.trainer(folder), run.trainer(folder / "resumed")
    unbroken.train()
    resumed.train(str(folder / "checkpoint-2"))
    return [[local(weight) for weight in trainer.model.parameters()] for trainer in (unbroken, resumed)]


@pytest.mark.gpu
def test_two_gloo_ranks_on_one_card_save_and_resume(tmp_path):
    for unbroken, resumed in run_ranks(2, resume, tmp_path, device="cuda"):
        torch.testing.assert_close(resumed, unbroken)


@pytest.mark.multi_gpu
def test_two_nccl_ranks_train_as_one_process_does(tmp_path):
    for precision, (run, limit) in PRECISIONS.items():
        (alone,) = on_cuda(1, "nccl", {"plain": run}, tmp_path / precision / "one")
        sharded = {name: run.on(2, schedule) for name, schedule in SCHEDULES.items()}
        ranks = on_cuda(2, "nccl", sharded | {"replicas": run.on(1)}, tmp_path / precision / "two")
        for name in ranks[0]:
            check([rank[name] for rank in ranks], alone["plain"], 2 if name in sharded else 1, limit)
