"""Quantized models: made, trained, saved and loaded."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hf_moe import ExpertQuantizationConfig, dequantize_experts, load_packed, prepare_moe, quantize_experts
from hf_moe.kernels.formats import FORMATS
from hf_moe.prepare.quantization import count_weights, loading, quantized_format
from hf_moe.prepare.quantization.modules import expert_weights
from tests.kernels.cases import assert_identical, assert_near
from tests.prepare.experts.models import LAYOUTS, adapt, build, experts_of, results
from tests.prepare.quantization.publishing import damage

CASES = [*zip(LAYOUTS, ["fp8", "nf4", "mxfp4", "fp8", "nf4"], strict=True), ("gpt_oss", "fp8")]
cases = pytest.mark.parametrize(("name", "format"), CASES)


def rounded(name, format):
    return dequantize_experts(quantize_experts(build(name), format))


def logits(model):
    return {"logits": results(model)["logits"]}


@cases
def test_adapters_on_quantized_experts_match_those_on_their_values(device, name, format):
    quantized = adapt(copy.deepcopy(quantize_experts(build(name), format))).to(device)
    assert quantized_format(quantized) == format
    assert_near(results(quantized), results(adapt(rounded(name, format)).to(device)), 1e-4)


@cases
def test_quantizing_while_loading_and_loading_what_was_saved(name, format, tmp_path, monkeypatch):
    build(name).save_pretrained(tmp_path / "plain")
    expected, config = quantize_experts(build(name), format), ExpertQuantizationConfig(format)
    loaded, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, output_loading_info=True
    )
    assert not any(info.values())
    for number, model in enumerate((loaded, expected)):
        assert_identical(model.state_dict(), expected.state_dict())
        model.save_pretrained(tmp_path / str(number))
        again, info = AutoModelForCausalLM.from_pretrained(tmp_path / str(number), output_loading_info=True)
        assert not any(info.values())
        assert_identical(results(adapt(again)), results(adapt(copy.deepcopy(expected))))


def test_loading_holds_one_plain_weight_at_a_time(tmp_path, monkeypatch):
    build("mixtral").save_pretrained(tmp_path)
    plain_weights, convert = [], loading._Quantize.convert

    def counting(self, inputs, model, **kwargs):
        weights = [p for p in model.parameters() if p.ndim == 3 and p.is_floating_point()]
        plain_weights.append(len(inputs) + sum(not weight.is_meta for weight in weights))
        return convert(self, inputs, **kwargs)

    monkeypatch.setattr(loading._Quantize, "convert", counting)
    load_packed(tmp_path, "nf4")
    assert plain_weights == [1] * 4


def test_an_expanded_model_merges_and_saves_as_a_stock_one(tmp_path):
    model = prepare_moe(adapt(quantize_experts(build("mixtral"), "nf4")))
    expected = logits(model)
    with pytest.raises(ValueError, match="Call hf_moe.dequantize_experts"):
        model.merge_adapter()
    dequantize_experts(model).merge_and_unload().save_pretrained(tmp_path)
    assert "quantiz" not in (tmp_path / "config.json").read_text()
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in load_file(tmp_path / "model.safetensors")
    assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected, 1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_casts_and_pickles_leave_the_bits_alone(format):
    model = quantize_experts(build("gpt_oss"), format)
    before = {name: weight.clone() for name, weight in experts_of(model).named_parameters() if "bias" not in name}
    experts = pickle.loads(pickle.dumps(experts_of(model.to(torch.bfloat16))))
    assert_identical(before, dict(experts.named_parameters()))
    assert experts.gate_up_proj.ds_shape == experts_of(build("gpt_oss")).gate_up_proj.shape
    assert count_weights(model) == count_weights(build("gpt_oss"))


def test_what_cannot_be_done_is_named(tmp_path):
    model = quantize_experts(build("mixtral"), "nf4")
    with pytest.raises(ValueError, match="Quantized experts cannot be trained"):
        model.requires_grad_()
    with pytest.raises(ValueError, match="purely quantized"):
        Trainer(model, TrainingArguments(tmp_path))
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="'eager' cannot read quantized experts"):
        results(model)
    with pytest.raises(ValueError, match="Call hf_moe.dequantize_experts"):
        adapt(model).merge_and_unload()  # with no forward pass and no prepare_moe before
    with pytest.raises(ValueError, match="'int3' is no format"):
        ExpertQuantizationConfig("int3")
    with pytest.raises(ValueError, match="Linear has no stacked feed-forward experts"):
        quantize_experts(torch.nn.Linear(2, 2), "nf4")


@pytest.mark.parametrize(
    ("fault", "message"), [("width", "multiples of 64.*have 96. Use 'mxfp4'"), ("nan", "holds NaN")]
)
def test_a_model_that_is_refused_is_left_as_it_was(fault, message):
    model = build("mixtral", intermediate_size=96 if fault == "width" else 128)
    if fault == "nan":
        model.model.layers[1].mlp.experts.down_proj.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=message):
        quantize_experts(model, "nf4")
    assert quantized_format(model) is None


@pytest.mark.parametrize(
    ("format", "value"), [("nf4", torch.nan), ("mxfp4", torch.nan), ("mxfp4", -torch.inf), ("fp8", torch.inf)]
)
def test_a_weight_that_is_not_finite_is_refused_while_loading(format, value, tmp_path):
    model = build("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[2, 3, 4] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="model.layers.1.mlp.experts.down_proj holds NaN or infinity"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=ExpertQuantizationConfig(format))


def test_nan_in_one_format_is_not_rounded_into_another():
    model = quantize_experts(build("mixtral"), "fp8")
    experts_of(model).down_proj.data[0, 0, 0] = 0x7F
    with pytest.raises(ValueError, match="holds NaN"):
        quantize_experts(model, "mxfp4")


@pytest.mark.parametrize(
    ("format", "pattern", "change", "message"),
    [
        (None, "1.mlp.experts.down_proj", lambda _: None, "lacks model.layers.1.mlp.experts.down_proj"),
        (None, "1.mlp.experts.down_proj", lambda t: t[:3], r"down_proj is \(3, 128, 64\) in the checkpoint"),
        ("fp8", "1.mlp.experts.down_proj_scales", lambda _: None, "lacks model.layers.1.mlp.experts.down_proj_scales"),
        ("fp8", "1.mlp.experts.down_proj_bias", lambda _: None, "lacks model.layers.1.mlp.experts.down_proj_bias"),
        ("nf4", "down_proj_scales", lambda t: t[..., :1], r"down_proj_scales is \(4, 64, 1\) in the checkpoint"),
    ],
)
def test_experts_that_are_missing_or_misshapen_are_refused(format, pattern, change, message, tmp_path):
    (quantize_experts(build("gpt_oss"), format) if format else build("gpt_oss")).save_pretrained(tmp_path)
    damage(tmp_path, pattern, lambda tensor: change(tensor) if format or tensor.ndim == 3 else tensor)
    options = {} if format else {"quantization_config": ExpertQuantizationConfig("nf4")}
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)


def test_weights_can_be_left_unquantized_by_name(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    config = ExpertQuantizationConfig("nf4", unquantized=["down_proj"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert [weight.is_quantized for weight in expert_weights(model)] == [True, False] * 2
    with pytest.raises(ValueError, match="'proj', which ends the key of no expert weight"):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=ExpertQuantizationConfig(unquantized=["proj"])
        )


def test_our_kernels_serve_transformers_own_fp8_experts():
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

    ours = experts_of(quantize_experts(build("qwen3_moe"), "fp8"))
    theirs, inputs = copy.deepcopy(ours), (torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2))
    theirs.block_size = [128, 128]
    for name in ("gate_up_proj", "down_proj"):
        delattr(theirs, f"{name}_format")
        setattr(theirs, name, torch.nn.Parameter(getattr(ours, name).view(torch.float8_e4m3fn), False))
        setattr(theirs, f"{name}_scale_inv", getattr(ours, f"{name}_scales").view(torch.float32))
    assert torch.equal(ALL_FP8_EXPERTS_FUNCTIONS["hf_moe"](theirs, *inputs), ours(*inputs))
    theirs.block_size = [1, 32]
    with pytest.raises(ValueError, match=r"block_size=\[1, 32\], but hf_moe reads only E4M3 in blocks of"):
        ALL_FP8_EXPERTS_FUNCTIONS["hf_moe"](theirs, *inputs)
