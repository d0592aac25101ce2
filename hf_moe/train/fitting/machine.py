"""The memory that a run may take, and the kind of its GPU."""

import math
import os
from typing import NamedTuple, Self

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.prepare.memory import GIB, available_host_bytes, free_bytes


def in_gib(nbytes: float) -> str:
    """Write an amount of a GPU's memory."""
    return f"{nbytes / GIB:.1f} GiB"


def in_gb(nbytes: float) -> str:
    """Write an amount of the host's memory."""
    return f"{nbytes / 1e9:.1f} GB"


class Card(NamedTuple):
    """A kind of GPU: its `kernels`, how fast it works in a whole pass, and how fast it reads the host's memory."""

    kernels: str
    operations_per_second: float
    link_bytes_per_second: float


HOPPER = Card("sm90", 350e12, 55e9)
"""These rates were measured on an H100 and an H200."""
OTHER_CARDS = Card("sm80", 120e12, 25e9)
"""These are assumed, for an A100 or an RTX card on PCIe 4."""


class Machine(NamedTuple):
    """What each rank of a run can count on.

    Attributes:
        gpu_bytes: The free memory of its GPU, or None if it has no CUDA GPU.
        host_bytes: The available memory of its host.
        ranks_on_host: How many ranks share that.
        card: The kind of its GPU.
        swap_bytes: What a run without one may take beyond `host_bytes`, slowly.
    """

    gpu_bytes: int | None
    host_bytes: int
    ranks_on_host: int = 1
    card: Card = HOPPER
    swap_bytes: float = 0

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """Measure what is free now for a process on `device`."""
        host_bytes, ranks = available_host_bytes(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device.type != "cuda":
            # Another kind of accelerator has memory of its own, or swap that grows, and so no limit that is known here.
            swap_bytes = psutil.swap_memory().free if device.type == "cpu" else math.inf
            return cls(None, host_bytes, ranks, swap_bytes=swap_bytes)
        is_hopper = GENERATIONS[HOPPER.kernels].runs_on(torch.cuda.get_device_capability(device))
        return cls(free_bytes(device), host_bytes, ranks, HOPPER if is_hopper else OTHER_CARDS)

    @classmethod
    def of_poorest_rank(cls, device: torch.device) -> Self:
        """Return the least that any rank has, so that all make one plan, or refuse together. Every rank must call this.

        None goes on to load its weights before all have measured.
        """
        PartialState().wait_for_everyone()  # NCCL takes its own memory in the first collective.
        machines = gather_object([cls.of(device)])
        poorest_host = min(machines, key=lambda machine: machine.host_bytes / machine.ranks_on_host)
        on_gpus = [machine.gpu_bytes for machine in machines if machine.gpu_bytes is not None]
        return poorest_host._replace(gpu_bytes=min(on_gpus, default=None))
