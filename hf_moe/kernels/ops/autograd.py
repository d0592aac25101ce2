"""Helpers that connect launches to PyTorch's autograd and compiler."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from hf_moe.kernels.runtime.layouts import conformed, layouts_of

P = ParamSpec("P")
R = TypeVar("R")


def opaque(
    name: str, function: Callable[P, R], shapes: Callable[..., Any], schema: str | None = None
) -> Callable[P, R]:
    """Show `function` to torch.compile as one operator.

    `shapes` takes the same arguments and returns empty results like its own. Neither may return an input. The
    operator's `schema` is by default read from the annotations of `function`.

    A call through torch's dispatcher takes longer than the launches behind it, so only traced code makes one.
    """
    # Launches read memory as contiguous, so the compiler must keep the strides that eager code would have had.
    torch.library.custom_op(
        f"hf_moe::{name}", function, mutates_args=(), schema=schema, tags=[torch.Tag.needs_exact_strides]
    ).register_fake(shapes)
    operator = getattr(torch.ops.hf_moe, name).default

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return operator(*args, **kwargs) if torch.compiler.is_compiling() else function(*args, **kwargs)

    return call


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Save tensors for `begin_backward`."""
    ctx.save_for_backward(*tensors)
    if not torch.compiler.is_compiling():
        ctx.layouts = layouts_of(tensors)


def begin_backward(ctx: Any) -> list[Any]:
    """Return the saved tensors as they were saved, although hooks may hand them back in another dtype or layout."""
    if torch.compiler.is_compiling():
        return list(ctx.saved_tensors)
    refuse_second_derivative()
    return conformed(ctx.saved_tensors, ctx.layouts)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "hf_moe's kernels have no second derivative, which create_graph=True asks for. "
            'Run the forward pass under hf_moe.use_kernels("torch").'
        )
