"""The inputs that checkpointed blocks keep for the backward pass, which wait on the host when the GPU is short."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_moe.compat.autograd import saved_tensors_are_hooked
from hf_moe.compat.cuda import use_expandable_segments
from hf_moe.prepare.memory import GIB, free_bytes

PAGE_BYTES = 2**23
"""Inputs wait in pages of this one size, so that torch's pinned allocator reuses them for passes of any length."""
LONG_PASS_TOKENS = 32768
"""In a pass of so many tokens, single tensors take a large share of a small card, and copying one takes no time beside
a block's products. So no input is brought back early, and the allocator is told to leave no gaps between them."""


def reserved_bytes(input_bytes: int, layer_bytes: int) -> int:
    """Return the GPU memory that no saved input may take, where one input and one layer's experts have these sizes.

    It is a generous bound on one block's backward pass, its dequantized weight and a chunk of logits. Too large a bound
    costs little, since the copies run beside the products.
    """
    return 96 * input_bytes + 4 * layer_bytes + GIB


class BlockInputs:
    """Sends the inputs of one pass's first blocks to the host, as many of them as the GPU has no room for.

    The first blocks' inputs are needed last, so the backward pass begins with those that have stayed.

    Args:
        blocks: How many blocks the pass has.
        layer_bytes: The size of one layer's experts.
    """

    def __init__(self, blocks: int, layer_bytes: int) -> None:
        self._blocks, self._layer_bytes = blocks, layer_bytes
        self._still_to_send: int | None = None
        self._latest: _WaitingInput | None = None

    @contextmanager
    def saving(self, hidden: Tensor) -> Iterator[None]:
        """Inside, what autograd saves of `hidden` may go to the host. A user's own hooks take precedence."""
        if self._still_to_send is None:
            self._still_to_send = 0 if saved_tensors_are_hooked() else self._blocks - self._room_for(hidden)
            if self._still_to_send > 0 and hidden.is_cuda and _is_long(hidden):
                use_expandable_segments()
                torch.cuda.empty_cache()
        self._still_to_send -= 1
        if self._still_to_send < 0 or not hidden.is_contiguous():
            yield
            return

        self._latest = waiting = _WaitingInput(hidden, before=None if _is_long(hidden) else self._latest)
        # Autograd keeps both hooks until the backward pass, so neither may refer to `hidden` or to this object.
        with torch.autograd.graph.saved_tensors_hooks(_packing(id(hidden), waiting), _unpack):
            yield
        waiting.leave_device()

    def _room_for(self, hidden: Tensor) -> int:
        """Return how many inputs like `hidden` can stay where they are."""
        if not hidden.is_cuda:
            return self._blocks
        return max(free_bytes(hidden.device) - reserved_bytes(hidden.nbytes, self._layer_bytes), 0) // hidden.nbytes

    def close(self) -> None:
        """End the forward pass. From now on the autograd graph alone keeps the inputs."""
        self._latest = None


class _WaitingInput:
    """A tensor that is copied to the host while its block runs, and back while the block after it runs backward.

    Its memory on the GPU is freed only after the compute stream has been told to wait for the copy. `record_stream`
    would be as safe, but would hold that memory for as long as the host runs ahead of the GPU.
    """

    def __init__(self, tensor: Tensor, before: "_WaitingInput | None") -> None:
        self._device, self._runtime = tensor.device, torch.get_device_module(tensor.device)
        self._copied, self._before = self._runtime.Event(), before
        self._like = torch.empty_like(tensor, device="meta")
        self._on_device: Tensor | None = tensor.detach()
        self._pages = [
            torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda)[: len(part)]
            for part in _parts(self._on_device)
        ]
        self._copy(self._pages, _parts(self._on_device))

    def __del__(self) -> None:
        self.leave_device()

    def leave_device(self) -> None:
        """Let go of the tensor on the GPU. Work that is queued from now on waits for the latest copy."""
        if self._on_device is not None:
            self._runtime.current_stream(self._device).wait_event(self._copied)
            self._on_device = None

    def take(self) -> Tensor:
        """Return the tensor on the GPU, and start to bring back the input of the block before."""
        tensor = self._bring_back()
        self.leave_device()
        if self._before is not None:
            self._before._bring_back()
        return tensor

    def _bring_back(self) -> Tensor:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._like, device=self._device)
            self._copy(_parts(self._on_device), self._pages)
        return self._on_device

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        side = _side_stream(self._device)
        side.wait_stream(self._runtime.current_stream(self._device))
        with self._runtime.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied.record(side)


def _is_long(hidden: Tensor) -> bool:
    return hidden.shape[:-1].numel() >= LONG_PASS_TOKENS


def _packing(identity: int, waiting: _WaitingInput) -> Callable[[Tensor], Any]:
    return lambda tensor: waiting if id(tensor) == identity else tensor.detach()


def _unpack(saved: Tensor | _WaitingInput) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.take()


def _parts(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).view(torch.uint8).split(PAGE_BYTES))


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
