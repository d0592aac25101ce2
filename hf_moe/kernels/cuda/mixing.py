"""Launches csrc/mixing.cuh."""

from functools import cache

import torch
from torch import Tensor

from hf_moe.kernels.cuda.launch import C_ACTIVATIONS, Buffer, Kernel, Launches, aligned, instance, submit

MAX_CHOICES = 2048  # each warp keeps a sum for every one in shared memory


def forward(shared: Tensor, delta: Tensor, weights: Tensor, activation: str, width: int, save: bool) -> list[Tensor]:
    """Return the weighted activations and their sum, followed, if `save`, by the pre-activation."""
    weighted, mixed, *saved = results = empty_results(shared, delta, weights, activation, width, save)
    submit(_forward, aligned(shared), aligned(delta), weights, saved[0] if save else None, weighted, mixed, activation)
    return results


def backward(h: Tensor, weights: Tensor, d_weighted: Tensor, d_mixed: Tensor, activation: str) -> list[Tensor]:
    """Return the gradients of shared, delta and weights."""
    gradients = empty_gradients(h, weights)
    submit(_backward, h, weights, aligned(d_weighted), aligned(d_mixed), *gradients, activation)
    return gradients


def empty_results(shared: Tensor, delta: Tensor, weights: Tensor, _: str, width: int, save: bool) -> list[Tensor]:
    results = [delta.new_empty((*weights.shape, width)), delta.new_empty((shared.shape[0], width))]
    return [*results, torch.empty_like(delta)] if save else results


def empty_gradients(h: Tensor, weights: Tensor, *_: object) -> list[Tensor]:
    return [h.new_empty((h.shape[0], h.shape[2])), torch.empty_like(h), torch.empty_like(weights)]


@cache
def _kernel(name: str, template: str, layout: str, dtype: torch.dtype, activation: str, parts: int) -> Kernel:
    return Kernel(name, "mixing.cuh", instance(template, dtype, C_ACTIVATIONS[activation], parts), layout)


def _forward(
    shared: Buffer, delta: Buffer, weights: Buffer, h: Buffer | None, weighted: Buffer, mixed: Buffer, activation: str
) -> Launches:
    tokens, k, n = weighted.shape
    kernel = _kernel("mix", "Mix", "6P2i", delta.dtype, activation, delta.shape[2] // n)
    return kernel(delta.gpu, tokens, 256, shared, delta, weights, h, weighted, mixed, k, n)


def _backward(
    h: Buffer,
    weights: Buffer,
    d_weighted: Buffer,
    d_mixed: Buffer,
    d_shared: Buffer,
    d_delta: Buffer,
    d_weights: Buffer,
    activation: str,
) -> Launches:
    tokens, k, n = d_weighted.shape
    kernel = _kernel("mix_gradient", "MixGradient", "7P2i", h.dtype, activation, h.shape[2] // n)
    return kernel(
        h.gpu, tokens, 256, h, weights, d_weighted, d_mixed, d_shared, d_delta, d_weights, k, n, shared=32 * k
    )
