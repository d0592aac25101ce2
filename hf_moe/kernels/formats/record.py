"""The record that describes a format of quantized weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, int, int]
Relabel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class PublishedLayout(NamedTuple):
    """How the checkpoints that others publish store a format."""

    config: dict[str, Any]
    """The `quantization_config` of their config.json."""
    codes_suffix: str
    """What follows the weight's name in the key of its codes."""
    scales_suffix: str
    """What follows the weight's name in the key of its scales."""
    codes_dtype: str
    """The dtype of the codes, as safetensors spells it."""
    scales_dtypes: tuple[str, ...]
    """The dtypes in which publishers store the scales, likewise."""
    codes_extra_axes: int
    """How many axes a row of codes takes beyond one."""
    for_transposed: bool | None
    """Whether the models that use this layout store their plain weights as (E, in, out). None if they may do either,
    and lay out the codes as they would the weights, which only square blocks allow."""
    write: Relabel
    """Gives our codes and scales the published shapes and dtypes, without changing a bit."""
    read: Relabel
    """The reverse of `write`."""


class Format(NamedTuple):
    """A way to store weights (E, out, in) as codes and scales. A weight is its code's value times its block's scale.

    Codes and scales are both held in integer tensors, since nothing casts those along with a model, or trains them.
    None is an int16, which the collectives of distributed training cannot send.
    """

    name: str
    codes_dtype: torch.dtype
    codes_per_element: int
    scales_dtype: torch.dtype
    block: tuple[int, int]
    """The height and width of the block of weights that share a scale."""
    width_multiple: int
    """A row's width must be a multiple of this."""
    encode: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Rounds one expert's float32 matrix to its codes and scales."""
    decode: Callable[[Tensor, Tensor], Tensor]
    """Turns one expert's codes and scales into a float32 matrix. It is the reference for `cuda_decoder`."""
    cuda_decoder: str
    """The type in csrc/quantized.cuh that decodes the format inside the kernels."""
    published: PublishedLayout | None = None
    """The usual layout of published checkpoints, if there are any."""
    other_layouts: tuple[PublishedLayout, ...] = ()
    """Layouts in which other publishers store the same bits."""
    elements_per_scale: int = 1
    scales_before_blocks: int = 0
    """How many elements for each row come before the blocks' scales. With any, an expert's scales are one vector."""

    def codes_shape(self, shape: tuple[int, ...]) -> Shape:
        num_experts, height, width = shape
        return num_experts, height, width // self.codes_per_element

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        (num_experts, height, width), (block_height, block_width) = shape, self.block
        down, across = -(-height // block_height), -(-width // block_width) * self.elements_per_scale
        if self.scales_before_blocks:
            return num_experts, height * self.scales_before_blocks + down * across
        return num_experts, down, across

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Return the memory that weights of this shape take, with their scales."""
        codes, scales = math.prod(self.codes_shape(shape)), math.prod(self.scales_shape(shape))
        return codes * self.codes_dtype.itemsize + scales * self.scales_dtype.itemsize
