"""Pinned host memory, which a GPU reads six times as fast as ordinary memory, and without the host's help."""

import ctypes
import math
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_moe.compat.compiler import tensor_at
from hf_moe.kernels.runtime import driver
from hf_moe.prepare.memory import GIB, available_host_bytes

_WAY_OUT = "Keep more experts on the GPU with keep_gib, quantize them to 4 bits, or"


def check_host_memory(nbytes: int) -> None:
    """Raise unless the host has `nbytes` free for experts. Past that, the system would kill the process unannounced."""
    if nbytes > (available := available_host_bytes()):
        raise MemoryError(
            f"The offloaded experts need {nbytes / GIB:.1f} GiB more of host memory, but {available / GIB:.1f} GiB are "
            f"available. {_WAY_OUT} free some memory."
        )


def pinned_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Return a CPU tensor in memory that is pinned for `device`, by default the current GPU if there is one.

    The memory has the tensor's exact size and is freed with it. torch's own allocator would round the size up to a
    power of two, and never give the memory back.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes or not (torch.cuda.is_available() if device is None else device.type == "cuda"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    gpu = driver.gpu(torch.cuda.current_device() if device is None else device.index)
    if (address := gpu.allocate_pinned(nbytes)) is None:
        raise MemoryError(
            f"The CUDA driver cannot pin {nbytes / GIB:.2f} GiB more for the offloaded experts, with "
            f"{available_host_bytes() / GIB:.1f} GiB of host memory available. {_WAY_OUT} raise the limit on locked "
            "memory (ulimit -l; WSL pins at most half of the memory)."
        )
    memory = (ctypes.c_byte * nbytes).from_address(address)
    weakref.finalize(memory, _free, gpu, address, os.getpid()).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)


def _free(gpu: driver.Gpu, address: int, owner: int) -> None:
    if os.getpid() == owner:  # A data loader's forked worker must not call the driver.
        torch.cuda.synchronize(gpu.index)  # A queued copy may still read this memory.
        gpu.free_pinned(address)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on the host, in memory that is pinned if `device` is a GPU. It is copied only if it must be."""
    if tensor.is_cpu and (device.type != "cuda" or tensor.is_pinned()):
        return tensor
    check_host_memory(tensor.nbytes)
    return laid_out_like(tensor, pinned_empty([tensor.nbytes], torch.uint8, device)).copy_(tensor)


def laid_out_like(tensor: Tensor, memory: Tensor) -> Tensor:
    """Return the start of the bytes `memory` as a tensor with the dtype, shape and order of axes that `tensor` has."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return memory[: tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, strides)


def mapped(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor through which `device` reads the pinned `tensor` where it lies. It keeps no memory alive."""
    if device.type != "cuda":
        return tensor
    return tensor_at(driver.gpu(device.index).address_of_pinned(tensor.untyped_storage().data_ptr()), tensor, device)
