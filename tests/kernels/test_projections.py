"""Experts that are transposed, adapted or quantized, against a loop over the weights that those stand for."""

import pytest
import torch

from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.formats import FORMATS, dequantize, nvfp4, quantize
from tests.kernels.cases import TOLERANCE, assert_identical, assert_near, change_hopper, check, interleaved, make
from tests.kernels.dry_run import dry_run

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KINDS = {
    "swiglu": {},
    "gelu-bias": {"gated": False, "bias": True},
    "gpt-oss": {"activation": interleaved, "bias": True},
}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
formats = pytest.mark.parametrize("format", FORMATS)
# The others differ from one of these only in where a scale lies.
main_formats = pytest.mark.parametrize("format", MAIN_FORMATS := ["nf4", "mxfp4", "nvfp4", "fp8"])
FEW_AND_RAGGED = {"tokens": 13, "hidden": 3208, "inner": 1096}
SLACK = 0.01 / TOLERANCE[BF16]  # LoRA's narrow activations are rounded too


def lora(case, *arguments, **settings):
    return case.freeze("up", "down").adapt(*arguments, **settings)


@kinds
@pytest.mark.parametrize("sizes", [{"tokens": 3}, FEW_AND_RAGGED, {"hidden": 200, "inner": 328}], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts(anywhere, kind, sizes, transposed):
    case = make(anywhere, BF16, **sizes, **kind)
    check(case.transpose() if transposed else case, BF16)


@kinds
@pytest.mark.parametrize("sizes", [{"tokens": 3}, {}, {"hidden": 200, "inner": 328, "experts": 70}], ids=str)
def test_lora(anywhere, kind, sizes):
    check(lora(make(anywhere, BF16, **sizes, **kind)), BF16, SLACK)


@pytest.mark.parametrize("rank", [1, 4, 24, 65, 256])
@pytest.mark.parametrize("tokens", [3, 300])
def test_any_rank(anywhere, rank, tokens):
    check(lora(make(anywhere, BF16, tokens), rank), BF16, SLACK)


@pytest.mark.parametrize("name", ["up", "down"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_one_adapter_in_the_experts_dtype(anywhere, name, dtype):
    check(lora(make(anywhere, dtype), names=[name], dtype=dtype), dtype, SLACK)


@pytest.mark.parametrize("frozen", [(), ("up_a", "down_a"), ("up_b", "down_b", "x"), ("up", "down_a")], ids=str)
def test_adapters_beside_weights_that_train(anywhere, frozen):
    check(make(anywhere, BF16, activation=interleaved).transpose().adapt().freeze(*frozen), BF16, SLACK)


def test_adapters_with_skipped_assignments_and_idle_experts(anywhere):
    case = lora(make(anywhere, BF16))
    case.index = torch.tensor([-1, 1, 1, 4], device=anywhere)[case.index]
    check(case, BF16, SLACK)


@pytest.mark.parametrize("transposed", [False, True])
def test_float32_tokens_and_adapters_under_autocast(gpu, transposed):
    case = lora(make(gpu, FP32, tokens=5).transpose() if transposed else make(gpu, FP32))
    with torch.autocast(gpu, BF16):
        actual = case.run()
        with torch.no_grad():
            assert_near({"y": case.forward()}, actual, SLACK * TOLERANCE[BF16])
    assert_near(actual, case.expected(), SLACK * TOLERANCE[BF16])


@main_formats
@pytest.mark.parametrize("kind", ["swiglu", "gpt-oss"])
@pytest.mark.parametrize("tokens", [3, 300])
def test_quantized(anywhere, format, kind, tokens):
    check(make(anywhere, BF16, tokens, hidden=320, **KINDS[kind]).quantize(format).adapt(), BF16, SLACK)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize(
    ("format", "kind"),
    [(None, "swiglu"), (None, "gpt-oss"), *((name, "gpt-oss" if name == "mxfp4" else "swiglu") for name in FORMATS)],
)
def test_partial_tiles_in_each_format(gpu, format, kind, tokens):
    case = make(gpu, BF16, tokens, hidden=320, **KINDS[kind])
    case = case.transpose() if (format, kind) == (None, "gpt-oss") else case
    check(case.quantize(format).adapt() if format else lora(case), BF16, SLACK)


@formats
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_quantized_in_other_dtypes(anywhere, format, dtype):
    check(make(anywhere, dtype).quantize(format), dtype)


@formats
@pytest.mark.parametrize("tokens", [3, 300, 5000])
def test_the_kernels_decode_as_the_reference_does_bit_for_bit(gpu, format, tokens):
    case = make(gpu, BF16, tokens, hidden=320, inner=576).quantize(format)
    quantized = case.run()
    case.quantized = {}
    assert_identical(quantized, case.run())


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("tokens", [3, 300, 5000])
def test_the_kernels_give_each_row_of_nvfp4_its_own_multiplier_and_divisor(gpu, dtype, tokens):
    case = make(gpu, dtype, tokens, hidden=320, inner=576).quantize("nvfp4")
    for name, weight in case.quantized.items():
        for stored in weight.scales:
            factors, blocks = nvfp4.Scales.split(stored, weight.shape[1])
            stored.copy_(nvfp4.Scales(factors * (1 + torch.rand_like(factors)), blocks).joined())
        case.leaves[name] = dequantize(weight, dtype)
    quantized = case.run()
    case.quantized = {}
    assert_identical(quantized, case.run())


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "int4", "int4_g128", "fp8_channel"])
def test_a_gpu_rounds_as_the_cpu_does(format):
    """An export quantizes on the CPU again what was quantized on a GPU for training."""
    weight = torch.randn(8, 256, 320).bfloat16()
    on_gpu, on_cpu = quantize(weight.cuda(), format).to("cpu"), quantize(weight, format)
    assert torch.equal(on_gpu.codes, on_cpu.codes) and torch.equal(on_gpu.scales, on_cpu.scales)


@pytest.mark.parametrize("format", [None, *MAIN_FORMATS])
def test_many_waves_repeat_bit_for_bit(gpu, format, monkeypatch):
    decodes = GENERATIONS["sm90"].decodes(1, 1)
    change_hopper(monkeypatch, decodes=lambda *_: decodes)  # however many rows
    case = make(gpu, BF16, tokens=9001, hidden=1088, inner=448, experts=37, k=3)
    case = lora(case.quantize(format) if format else case)
    check(case, BF16, SLACK)
    first = case.run()
    for _ in range(10):
        assert_identical(case.run(), first)


@main_formats
def test_ragged_tiles_followed_by_idle_ones(gpu, format):
    """gpt-oss on a short batch: an odd number of tiles across, and experts that end anywhere in a tile."""
    case = make(gpu, BF16, tokens=2048, hidden=2880, inner=2880, experts=32, k=4, **KINDS["gpt-oss"])
    case.quantize(format).adapt().freeze("up_bias", "down_bias")
    for turn in range(100):  # a race here shows as a deadlock, and only now and then
        case.index = (torch.randn(2048, 32, device=gpu) + (1 + turn % 3) * torch.randn(32, device=gpu)).topk(4).indices
        assert_identical(case.run(), case.run())


def test_lora_costs_no_gradient_of_a_frozen_weight():
    with dry_run("sm90") as gpu:
        lora(make("cpu", BF16)).run()
    sums = [source.kernel for source in gpu.loaded if "WeightGradient" in source.kernel]
    assert sums and all("Mainloop<2,1," in kernel for kernel in sums)


@formats
def test_backward_keeps_no_expanded_weight(anywhere, format):
    case, saved = make(anywhere, BF16, tokens=8).quantize(format), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        case.forward()
    assert max(tensor.numel() for tensor in saved if tensor.is_floating_point()) < case.leaves["down"].numel() / 8


@main_formats
def test_another_layer_between_the_two_passes_changes_no_gradient(gpu, format):
    case, other = (make(gpu, BF16, tokens=600).quantize(format).adapt() for _ in range(2))

    def interrupted():
        y = case.forward()
        other.forward()
        return y

    assert_identical(case.run(interrupted), case.run())


def test_a_wrong_adapter_is_named():
    case = lora(make("cpu", FP32))
    case.leaves["down_b"] = case.leaves["down_b"][..., :8]
    with pytest.raises(ValueError, match=r"down's B has shape \(4, 128, 8\).*\(4, 128, 16\)"):
        case.forward()
