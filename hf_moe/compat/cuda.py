"""The private names of torch's CUDA bindings. They hold in torch 2.11 to 2.13."""

import os

import torch


def current_raw_stream(device_index: int) -> int:
    """Return the handle of torch's current stream, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def use_expandable_segments() -> None:
    """Have torch's allocator map memory page by page from now on, unless the user has configured that allocator."""
    if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
