"""Which implementation runs: the setting, and what it means for a tensor."""

import threading
from functools import cache

import torch
from torch import Tensor

CHOICES = ("auto", "sm90", "sm80", "torch")
HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)

_choice = "auto"
_in_force: list["use_kernels"] = []  # blocks in different threads need not end in the order that they began


class use_kernels:
    """Choose what runs on GPUs, from now on or for a `with` block. The choice holds for every thread.

    "auto" is the fastest that the GPU has. "sm90" is the kernels for Hopper alone, "sm80" those for any GPU from
    Ampere on, Hopper included, and "torch" is plain PyTorch. The CPU always runs plain PyTorch.

    Args:
        choice: "auto", "sm90", "sm80" or "torch".
    """

    def __init__(self, choice: str) -> None:
        global _choice
        if choice not in CHOICES:
            raise ValueError(f"use_kernels({choice!r}) names no kernels. Use one of {', '.join(map(repr, CHOICES))}.")
        self._choice = _choice = choice
        _in_force.append(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        global _choice
        _in_force.remove(self)
        _choice = _in_force[-1]._choice if _in_force else "auto"


class _Thread(threading.local):
    plain = False


_thread = _Thread()


class plain_pytorch:
    """Run no kernels within a `with` block. Unlike `use_kernels`, this holds for the current thread alone."""

    def __enter__(self) -> None:
        self._before, _thread.plain = _thread.plain, True

    def __exit__(self, *_: object) -> None:
        _thread.plain = self._before


def backend_for(tensor: Tensor) -> str:
    """Return "sm90", "sm80" or "torch"."""
    if not tensor.is_cuda or tensor.dtype == torch.float64 or _thread.plain:
        return "torch"
    return _backend(tensor.device.index, _choice)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes this tensor: its own, unless autocast says otherwise."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    if tensor.dtype in FLOATS and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


@torch.compiler.assume_constant_result
def _backend(device: int, choice: str) -> str:
    return explain(device, choice)[0]


@cache
def explain(device: int, choice: str = "auto") -> tuple[str, str]:
    """The backend of a GPU under a choice, and the reason."""
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip:
        able, reason = ["torch"], "the kernels are for NVIDIA GPUs"
    elif (major, minor) == (9, 0):
        able, reason = ["sm90", "sm80", "torch"], "compute capability 9.0 has wgmma and TMA"
    elif major >= 8:
        able, reason = ["sm80", "torch"], f"compute capability {major}.{minor} has mma.sync and cp.async, but no wgmma"
    else:
        able, reason = ["torch"], f"the kernels need compute capability 8.0, and this GPU has {major}.{minor}"
    if choice == "auto":
        return able[0], reason
    if choice not in able:
        name = torch.cuda.get_device_name(device)
        raise ValueError(f'use_kernels({choice!r}) cannot run on {name}: {reason}. Use "auto" or {able[0]!r}.')
    return choice, f"use_kernels({choice!r}) chose it"
