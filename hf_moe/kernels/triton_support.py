"""Whether Triton can run on a device. torch.compile needs it on a GPU, and so do the kernels that are written in it."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from hf_moe.kernels.backend import backend_for

_LEAST_CAPABILITY = (8, 0)


def uses_triton(tensor: Tensor) -> bool:
    """Return whether kernels are wanted for `tensor`, and Triton can run them on its device."""
    return backend_for(tensor) != "torch" and triton_obstacle(tensor.device) is None


@torch.compiler.assume_constant_result
def triton_obstacle(device: torch.device) -> str | None:
    """Return why Triton cannot run on `device`, as a clause for a message, or None if it can."""
    return _obstacle(device)


@cache
def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the device is {device.type}, and not a GPU"
    if (capability := torch.cuda.get_device_capability(device)) < _LEAST_CAPABILITY:
        return f"the GPU has compute capability {capability[0]}.{capability[1]}, and Triton needs 8.0"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    # Triton builds a small Python extension for each kernel that it launches.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "there is no C compiler, which Triton needs (install gcc)"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's header files are missing, which Triton needs (install python3-dev)"
    return None
