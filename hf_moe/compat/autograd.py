"""What PyTorch's autograd engine tells only through private names."""

from collections.abc import Callable

import torch


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is under way was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], object]) -> None:
    """Call `callback` when the backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]
