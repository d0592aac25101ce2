"""How much of a GPU's memory, and of the host's, this process can still take."""

from pathlib import Path

import psutil
import torch

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    """Return the bytes that torch can still allocate on the CUDA `device`, counting those that it has cached."""
    return unreserved_bytes(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def unreserved_bytes(device: torch.device) -> int:
    """Return the bytes that torch can still take from the driver for the CUDA `device`.

    The driver's figure ignores `torch.cuda.set_per_process_memory_fraction`, so that limit is applied here.
    """
    unreserved, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(unreserved, allowed - torch.cuda.memory_reserved(device))


def available_host_bytes() -> int:
    """Return the host memory that can still be taken without swapping, within the container's limit if there is one."""
    available, limit_file = psutil.virtual_memory().available, _CGROUP / "memory.max"
    if not limit_file.exists() or (limit := limit_file.read_text().strip()) == "max":
        return available
    figures = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    cached_files = int(figures["active_file"]) + int(figures["inactive_file"])  # The kernel drops these on demand.
    return min(available, int(limit) - int((_CGROUP / "memory.current").read_text()) + cached_files)
