"""Run a function on several ranks of this machine."""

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

# Ranks are forked from a server that has paid for these imports once.
_IMPORTS = ["pytest", "tests.helpers", "transformers.trainer", "peft"]
_IMPORTS += [f"transformers.models.{family}.modeling_{family}" for family in ("gpt2", "llama", "mixtral")]
multiprocessing.set_forkserver_preload([*_IMPORTS, "hf_moe.runs.run"])


def run_ranks(size, function, *args, backend="gloo", device="cpu"):
    """Return `function(*args)` from each of `size` ranks. If one raises, the others are ended and its error shown."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.start_processes(
            _rank,
            (size, backend, device, Path(folder), function, args),
            nprocs=size,
            join=False,
            start_method="forkserver" if device == "cpu" else "spawn",  # CUDA does not survive a fork
        )
        deadline = time.monotonic() + SECONDS
        while not ranks.join(timeout=1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                pytest.fail(f"{function.__name__} did not end on {size} ranks within {SECONDS} s")
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(size)]


def _rank(rank, size, backend, device, folder, function, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ["LOCAL_RANK"] = "0" if (device, backend) == ("cuda", "gloo") else str(rank)  # gloo can share a card
    os.environ["ACCELERATE_USE_CPU"] = str(device == "cpu")
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=SECONDS), world_size=size, rank=rank
    )
    torch.save(function(*args), folder / str(rank))
    distributed.barrier()
    distributed.destroy_process_group()
