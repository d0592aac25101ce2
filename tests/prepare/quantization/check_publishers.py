"""Our decoders and exports against the code of compressed-tensors and ModelOpt. `make test-publishers` runs this."""

import copy

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM

from hf_moe import dequantize_experts, load_moe
from hf_moe.kernels.formats import nvfp4, quantize
from hf_moe.prepare.quantization.headers import TensorSpec
from hf_moe.prepare.quantization.toolkits.layouts import matrix_layout
from hf_moe.prepare.quantization.toolkits.settings import WRITTEN_FORMATS
from tests.helpers import relative_error
from tests.prepare.experts.models import build
from tests.prepare.quantization.toolkits import LAYOUTS
from tests.surgery.export.runs import export, logits, read_json, same_bits, save_base, stored, train


def ours(parts, format, dtype):
    return (
        matrix_layout("x", {name: TensorSpec.of(part) for name, part in parts.items()}, format).decode(parts).to(dtype)
    )


def theirs(parts, settings):
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    return BaseCompressor.get_value_from_registry(settings["format"]).decompress(parts, scheme)["weight"]


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("modelopt")])
def test_compressed_tensors_decodes_to_the_same_bits(name):
    format, encode, settings = LAYOUTS[name]
    for size in torch.logspace(-2, 0, 40):
        parts, values = encode("weight", size * torch.randn(256, 384))
        expected = theirs(parts, settings)
        assert same_bits(ours(parts, format, expected.dtype), expected)
        assert same_bits(values.to(expected.dtype), expected)  # so the other tests' checkpoints are right too


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_modelopts_nvfp4_has_the_same_values(dtype):
    """Its table has no negative zero, so the zeros' signs are left out."""
    for size in torch.logspace(-2, 0, 20):
        weight = (size * torch.randn(256, 384)).to(dtype)
        quantized, scales, factor = NVFP4QTensor.quantize(weight, 16)
        parts = {"weight": quantized._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
        expected = quantized.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        assert same_bits(ours(parts, "nvfp4", dtype) + 0.0, expected)

        _, (codes,), (own_scales,) = quantize(weight[None], "nvfp4")  # and we round as it does
        assert same_bits(codes, parts["weight"]) and same_bits(own_scales, nvfp4.Scales.of(scales, factor).joined())


@pytest.mark.parametrize("axis", [None, 0])
def test_modelopts_fp8_has_the_same_bits(axis):
    quantized, scales = FP8QTensor.quantize(torch.randn(256, 384), axis=axis)
    parts = {"weight": quantized._quantized_data, "weight_scale": scales}
    assert same_bits(ours(parts, "fp8_channel", torch.float32), quantized.dequantize(scale=scales))


@pytest.mark.parametrize(
    ("recipe", "format", "error"),
    [("NVFP4_DEFAULT", "nvfp4", 0.4), ("FP8_DEFAULT", "fp8", 0.2), ("FP8_PER_CHANNEL_PER_TOKEN", "fp8", 0.2)],
)
def test_a_checkpoint_that_modelopt_has_written_trains_and_exports(recipe, format, error, tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    model = build("qwen3_moe", vocab_size=512, architectures=["Qwen3MoeForCausalLM"])
    unquantized = logits(model)
    model = quantization.quantize(model, copy.deepcopy(getattr(quantization, f"{recipe}_CFG")), logits)
    for quantizer in filter(lambda module: isinstance(module, quantization.nn.TensorQuantizer), model.modules()):
        quantizer.disable_quant()  # its export runs the model, and it can simulate these formats only on a GPU
    export_hf_checkpoint(model, dtype=torch.bfloat16, export_dir=base)
    assert relative_error(logits(load_moe(base, dtype=torch.float32)), unquantized) < error

    train(base, adapter, std=0.01, load=load_moe)
    export(adapter, out, "--quantize", format)
    assert stored(out).keys() == stored(base).keys()
    assert read_json(out / "hf_quant_config.json") == read_json(base / "hf_quant_config.json")


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_the_publisher_reads_an_export(format, tmp_path):
    export(save_base(tmp_path / "base", dtype=torch.bfloat16, width=128), out := tmp_path / "out", "--quantize", format)
    prefix, settings = "model.layers.1.mlp.experts.3.down_proj.", read_json(out / "config.json")["quantization_config"]
    parts = {key.removeprefix(prefix): tensor for key, tensor in stored(out).items() if key.startswith(prefix)}
    experts = dequantize_experts(load_moe(out)).model.layers[1].mlp.experts
    if format == "nvfp4":
        quantized = NVFP4QTensor(experts.down_proj.shape[1:], torch.bfloat16, parts["weight"])
        scales = {"scale": parts["weight_scale"], "double_scale": parts["weight_scale_2"]}
        assert torch.equal(experts.down_proj[3], quantized.dequantize(**scales, block_sizes={-1: 16}))
    else:
        assert same_bits(experts.down_proj[3].detach(), theirs(parts, settings).bfloat16())
        stock = AutoModelForCausalLM.from_pretrained(out)
        assert torch.equal(stock.model.layers[1].mlp.experts.gate_up_proj, experts.gate_up_proj)
