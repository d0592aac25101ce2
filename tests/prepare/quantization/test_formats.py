"""Each format against an independent implementation, bit for bit."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hf_moe.kernels import QuantizedWeight
from hf_moe.kernels.formats import FORMATS, dequantize, quantize
from hf_moe.kernels.formats.mxfp4 import DEEPSEEK_V4_LAYOUT
from hf_moe.prepare.quantization import quantized_bytes
from tests.helpers import relative_error
from tests.kernels.cases import make
from tests.kernels.dry_run import dry_run

ERRORS = {"nf4": 0.1, "nvfp4": 0.1, "int4": 0.1, "fp8": 0.03, "fp8_channel": 0.03}
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def random_codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@dtypes
def test_nf4_is_bitsandbytes(dtype):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(3, 40, 192).to(dtype)
    codes, state = quantize_4bit(weight.flatten(0, 1), blocksize=64, quant_type="nf4")
    theirs = QuantizedWeight("nf4", codes.view(3, 40, 96), state.absmax.view(3, 40, 3).view(torch.int32))
    assert same_bits(dequantize(theirs, dtype), dequantize_4bit(codes, state).view(weight.shape))
    ours = quantize(weight, "nf4")
    assert torch.equal(ours.codes, theirs.codes) and torch.equal(ours.scales, theirs.scales)


def test_mxfp4_decodes_as_transformers_does():
    codes, scales = random_codes(3, 40, 5, 16), torch.randint(1, 250, (3, 40, 5), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(codes, scales).mT
    assert same_bits(dequantize(QuantizedWeight("mxfp4", codes.flatten(2), scales), torch.bfloat16), expected)


def test_deepseek_v4s_fp4_has_its_first_weight_in_the_low_nibble_and_a_power_of_two_for_32():
    codes = torch.tensor([0x21, 0xF7, 0x9C, 0x00] * 8, dtype=torch.uint8).view(torch.int8).view(1, 1, 32)
    scales = torch.tensor([[[0.25, 8.0]]]).to(torch.float8_e8m0fnu)
    weight = QuantizedWeight.from_published("mxfp4", {"": codes, "_scale_inv": scales}, DEEPSEEK_V4_LAYOUT)
    values = [0.5, 1, 6, -6, -2, -0.5, 0, 0] * 4
    assert dequantize(weight, torch.float32).tolist() == [[[scale * value for scale in (0.25, 8) for value in values]]]


@pytest.mark.parametrize("shape", [(256, 128), (200, 320)], ids=str)
@dtypes
def test_fp8_decodes_as_transformers_does(shape, dtype):
    quantized = quantize(torch.randn(1, *shape), "fp8")
    padded = functional.pad(quantized.codes[0], (0, -shape[1] % 128, 0, -shape[0] % 128)).view(torch.float8_e4m3fn)
    expected = Fp8Dequantize(None)._dequantize_one(padded, quantized.scales[0].view(torch.float32), dtype)
    assert same_bits(dequantize(quantized, expected.dtype)[0], expected[: shape[0], : shape[1]])


@pytest.mark.parametrize("format", FORMATS)
def test_quantizing_rounds_well(format):
    weight = torch.randn(2, 200, 320)
    weight[0, :128] = 0
    _, codes, scales = quantized = quantize(weight, format)
    rounded = dequantize(quantized, torch.float32)
    assert relative_error(rounded, weight) < ERRORS.get(format, 0.12) and not rounded[0, :128].any()
    assert codes.nbytes + scales.nbytes == quantized_bytes(weight.shape, format)
    assert not dequantize(quantize(0 * weight, format), torch.float32).any()


@pytest.mark.parametrize("format", ["nf4", "mxfp4", "nvfp4", "fp8", "fp8_channel"])
def test_quantizing_again_changes_nothing(format):
    weight = torch.randn(2, 200, 320)
    weight[0, :128] = 0
    rounded = dequantize(quantize(weight, format), torch.float32)
    torch.testing.assert_close(dequantize(quantize(rounded, format), torch.float32), rounded)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_knows_its_shape_and_its_experts(format):
    quantized = quantize(torch.randn(4, 200, 192), format)
    values = dequantize(quantized, torch.float32)
    for experts in ([3, 1], slice(1, 3), torch.tensor([2, 2, 0])):
        assert same_bits(dequantize(quantized.select(experts), torch.float32), values[experts])
    moved = quantized.to("meta")
    assert (moved.format, moved.shape, moved.codes.is_meta, moved.scales.is_meta) == (format, (4, 200, 192), True, True)


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_each_published_layout_keeps_every_bit(format):
    quantized, record = quantize(torch.randn(2, 200, 192), format), FORMATS[format]
    for layout in (record.published, *record.other_layouts):
        again = QuantizedWeight.from_published(format, quantized.to_published(layout), layout)
        assert same_bits(again.codes, quantized.codes) and same_bits(again.scales, quantized.scales)
    with pytest.raises(ValueError, match="No published layout holds experts in nf4. Use 'mxfp4' or 'fp8'"):
        quantize(torch.randn(1, 8, 64), "nf4").to_published()


def test_every_format_is_held_in_dtypes_that_gloo_and_nccl_can_broadcast():
    dtypes = {dtype for format in FORMATS.values() for dtype in (format.codes_dtype, format.scales_dtype)}
    assert dtypes <= {torch.uint8, torch.int8, torch.int32, torch.int64}


def test_formats_with_the_same_dtypes_and_shapes_do_not_collide(monkeypatch):
    mxfp4 = FORMATS["mxfp4"]
    negated = mxfp4._replace(name="negated", decode=lambda *parts: -mxfp4.decode(*parts), cuda_decoder="Negated")
    monkeypatch.setitem(FORMATS, "negated", negated)
    case = make("cpu", torch.bfloat16).quantize("mxfp4")
    other = replace(case, quantized={name: w._replace(format="negated") for name, w in case.quantized.items()})
    assert torch.equal(*(dequantize(c.quantized["up"], torch.float32) * sign for c, sign in ((case, 1), (other, -1))))
    with dry_run("sm90") as gpu:
        case.forward(), other.forward()
    assert {"Mxfp4", "Negated"} <= {word for source in gpu.loaded for word in source.kernel.split(",")}


@pytest.mark.parametrize("format", FORMATS)
def test_a_width_that_does_not_fit_is_named(format):
    with pytest.raises(ValueError, match=f"{format} needs widths that are multiples of .., but the experts have 40"):
        quantize(torch.zeros(1, 8, 40), format)
