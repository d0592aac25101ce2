"""Shows a launch to torch.compile as one operator, and spares eager code the cost of that."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def opaque(name: str, function: Callable[P, R], shapes: Callable[..., Any]) -> Callable[P, R]:
    """`shapes` takes the arguments of `function` and returns empty results like its own. Neither may return an input.

    A call through torch's dispatcher takes longer than the launches behind it, so only traced code makes one.
    """
    # Launches read memory as contiguous, so the compiler must keep the strides that eager code would have had.
    torch.library.custom_op(
        f"hf_moe::{name}", function, mutates_args=(), tags=[torch.Tag.needs_exact_strides]
    ).register_fake(shapes)
    operator = getattr(torch.ops.hf_moe, name).default

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return operator(*args, **kwargs) if torch.compiler.is_compiling() else function(*args, **kwargs)

    return call
