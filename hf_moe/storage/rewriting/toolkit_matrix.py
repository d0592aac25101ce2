"""Writing a matrix as compressed-tensors and ModelOpt store it.

A weight that was quantized before training keeps its scales, since new ones would round every value again. Only a block
that has outgrown its scale by more than half a step gets another.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_moe.kernels.formats import fp8, int4, mxfp4, nvfp4
from hf_moe.prepare.quantization.headers import TensorSpec
from hf_moe.prepare.quantization.toolkits.layouts import DIVISOR, MULTIPLIER, SCALES, SHAPE, MatrixLayout, Parts
from hf_moe.storage.rewriting.encodings import BlockFp8, Shape, encode_mxfp4, fp8_doublings
from hf_moe.storage.rewriting.rounding import E2M1, E4M3, INT4, round_keeping_change


class Context(NamedTuple):
    """What a matrix's scales depend on, beside its own values."""

    before: Tensor
    """The parameter that it is part of, before training. Servers give the gate and up projections one NVFP4 scale."""
    after: Tensor
    """The same, as it is to be written."""
    stored: Parts
    """The tensors that held the matrix, if it was in this layout already, and otherwise none."""


@dataclass(frozen=True)
class ToolkitMatrix:
    """A matrix in a `MatrixLayout`. Its tensors' keys differ from the plain weight's in their last part."""

    layout: MatrixLayout

    @property
    def format(self) -> str:
        return self.layout.format

    @property
    def names(self) -> list[str]:
        """The last parts of the tensors' keys, in the order of `specs`."""
        return [*self.layout.parts, *self.layout.companions]

    def specs(self, key: str, shape: Shape) -> dict[str, TensorSpec]:
        tensors = self.layout.parts | self.layout.companions
        return {key.removesuffix("weight") + name: spec for name, spec in tensors.items()}

    def decode(self, *tensors: Tensor) -> Tensor:
        return self.layout.decode(dict(zip(self.names, tensors, strict=True)))

    def encode(self, before: Tensor | None, after: Tensor, context: Context | None = None) -> tuple[Tensor, ...]:
        context = context or Context(after if before is None else before, after, {})
        specs = self.layout.parts | self.layout.companions
        if self.format == "nvfp4":
            codes, scales = _encode_nvfp4(before, after, context, MULTIPLIER if MULTIPLIER in specs else DIVISOR)
        else:
            codes, block_scales = self._encode_with_one_scale(before, after, context.stored.get(SCALES))
            scales = {SCALES: block_scales}
        codes = codes.contiguous().view(specs[self.layout.codes_name].dtype)
        tensors = {SHAPE: torch.tensor(after.shape), **context.stored, self.layout.codes_name: codes, **scales}
        return tuple(tensors[name].to(spec.dtype).reshape(spec.shape) for name, spec in specs.items())

    def _encode_with_one_scale(self, before: Tensor | None, after: Tensor, stored: Tensor | None) -> tuple[Tensor, ...]:
        spec = self.layout.parts[SCALES]
        if self.format == "mxfp4":
            return encode_mxfp4(before, after)
        if self.format == "fp8":
            old_scales = None if stored is None else stored.float().view(fp8.FP8.scales_shape((1, *after.shape))[1:])
            return BlockFp8(SCALES, spec.dtype).encode(before, after, old_scales)
        return (_encode_fp8 if self.format == "fp8_channel" else _encode_int4)(before, after, stored, spec)


def _encode_nvfp4(
    before: Tensor | None, after: Tensor, context: Context, factor_name: str
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the codes, and the two tensors of scales. `factor_name` is that of the whole matrix's."""
    before, after = _in_groups(before, after, after.numel() // nvfp4.BLOCK)
    if context.stored:
        factor = context.stored[factor_name].float().reshape(())
        multiplier, scales = factor if factor_name == MULTIPLIER else 1 / factor, context.stored[SCALES].flatten()
    else:
        multiplier = nvfp4.matrix_scale(context.before.abs().max())
        scales = nvfp4.block_scales((after if before is None else before).abs().amax(1), multiplier)
        factor = multiplier if factor_name == MULTIPLIER else 1 / multiplier

    # A value of up to 7 is within half a step of 6. Doubling the matrix's scale and halving the rest changes no value.
    reach = nvfp4.LARGEST_VALUE + 1
    growth = (context.after.abs().max() / (reach * nvfp4.LARGEST_SCALE * multiplier)).log2().ceil().clamp(min=0).exp2()
    multiplier, factor = multiplier * growth, factor * growth if factor_name == MULTIPLIER else factor / growth
    old, largest = (scales.float() / growth).to(fp8.E4M3).float(), after.abs().amax(1)
    scales = old.where(largest < reach * old * multiplier, nvfp4.block_scales(largest, multiplier).float())
    values = round_keeping_change(before, after, E2M1, scales[:, None] * multiplier)
    return mxfp4.nearest_codes(values), {SCALES: scales, factor_name: factor}


def _encode_int4(
    before: Tensor | None, after: Tensor, stored: Tensor | None, spec: TensorSpec
) -> tuple[Tensor, Tensor]:
    before, after = _in_groups(before, after, torch.Size(spec.shape).numel())
    if stored is None:
        stored = _int4_scales(after if before is None else before, spec.dtype)
    old = stored.float().reshape(-1, 1)
    fits = (after / old + 0.5).abs().amax(1, keepdim=True) <= -int4.LOWEST  # from -8.5 to 7.5
    scales = old.where(fits, int4.group_scales(after, after.shape[1], spec.dtype).float())
    return int4.pack(round_keeping_change(before, after, INT4, scales)).flatten(), scales


def _int4_scales(groups: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the scales that round these groups best. If they were rounded to INT4 before, it finds their old ones."""
    largest = groups.abs().amax(1, keepdim=True)
    candidates = torch.stack([largest / steps for steps in (7.5, int4.HIGHEST, -int4.LOWEST)])
    candidates = candidates.to(dtype).clamp(min=torch.finfo(dtype).smallest_normal).float()
    errors = torch.stack(
        [(INT4.snap(groups / each) * each - groups).square().sum(1, keepdim=True) for each in candidates]
    )
    return candidates.take_along_dim(errors.argmin(0, keepdim=True), 0)[0]


def _encode_fp8(before: Tensor | None, after: Tensor, stored: Tensor | None, spec: TensorSpec) -> tuple[Tensor, Tensor]:
    before, after = _in_groups(before, after, torch.Size(spec.shape).numel())
    largest = after.abs().amax(1, keepdim=True)
    if stored is None:
        old = largest if before is None else before.abs().amax(1, keepdim=True)
        stored = (old.where(old > 0, largest.where(largest > 0, 1)) / E4M3.largest).to(spec.dtype)
    scales = stored.float().reshape(-1, 1).clamp(min=torch.finfo(spec.dtype).smallest_normal)
    scales = scales * fp8_doublings(scales, largest)
    return round_keeping_change(before, after, E4M3, scales).to(fp8.E4M3), scales


def _in_groups(before: Tensor | None, after: Tensor, count: int) -> tuple[Tensor | None, Tensor]:
    """Return both matrices with a row for each of the `count` groups of weights that share a scale."""
    return None if before is None else before.reshape(count, -1), after.reshape(count, -1)
