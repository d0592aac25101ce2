"""Run a function on several ranks of this machine: on the CPU, on a GPU each, or all on one GPU."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed

SECONDS = 300  # a hang becomes a failure after this long
START_METHOD = os.environ.get("RANKS_START_METHOD", "forkserver")  # "spawn" is slower, and needs no clean server

multiprocessing.set_forkserver_preload(["tests.rank_server"])


def run_ranks(size, function, *args, **options):
    """Return `function(*args)` from each of `size` ranks. If one raises, the others are ended and its error shown."""
    return start_ranks(size, function, *args, **options)()


def start_ranks(size, function, *args, backend="gloo", device="cpu", seconds=SECONDS):
    """Start what `run_ranks` runs, and return a function that waits for the results."""
    folder = tempfile.TemporaryDirectory()
    arguments = size, backend, device, seconds, Path(folder.name), function, args
    ranks = torch.multiprocessing.start_processes(_rank, arguments, size, join=False, start_method=START_METHOD)
    deadline = time.monotonic() + seconds

    def results():
        with folder:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline and any(process.is_alive() for process in ranks.processes):
                    for process in ranks.processes:
                        process.kill()
                    pytest.fail(f"{function.__name__} did not end on {size} ranks within {seconds} s")
            return [torch.load(Path(folder.name, str(rank)), weights_only=False) for rank in range(size)]

    return results


def _rank(rank, size, backend, device, seconds, folder, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ.update(ACCELERATE_USE_CPU=str(device == "cpu"), OMP_NUM_THREADS="1")
    if device == "cuda":
        if torch.cuda.device_count() < size:
            _pose_as_a_node(rank)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    distributed.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=seconds), world_size=size, rank=rank
    )
    torch.save(function(*args), folder / str(rank))
    distributed.barrier()
    distributed.destroy_process_group()


def _pose_as_a_node(rank):
    """NCCL lets ranks share a GPU only if it takes them for different hosts, which then talk over loopback sockets."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"node-{rank}")
    os.environ.update(NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")  # RAS listens on one fixed port
