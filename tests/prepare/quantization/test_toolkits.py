"""Checkpoints of compressed-tensors and ModelOpt load with the values that they hold, or are refused."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_moe import dequantize_experts, load_moe, load_packed
from hf_moe.prepare.quantization import quantized_format
from hf_moe.prepare.quantization.modules import expert_weights
from tests.helpers import slow_but
from tests.prepare.experts.models import build
from tests.prepare.quantization.publishing import damage, is_projection
from tests.prepare.quantization.toolkits import (
    LAYOUTS,
    compressed_tensors,
    int4_settings,
    modelopt,
    move_settings_to_modelopts_file,
    publish,
    split_stacks,
)
from tests.stock_models import tiny_stock
from tests.stock_vision_models import tiny_vision_model
from tests.surgery.export.runs import add_tensors, edit_json, read_json

SMALL = {"num_hidden_layers": 1, "moe_intermediate_size": 32}


def assert_holds(model, expected):
    torch.testing.assert_close(dequantize_experts(model).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_bit_for_bit_and_is_saved_so(layout, tmp_path):
    expected = publish(layout, tmp_path)
    report = {}

    class Reporting:
        @staticmethod
        def from_pretrained(*args, **kwargs):
            loaded, found = AutoModelForCausalLM.from_pretrained(*args, **kwargs)
            report.update(found)
            return loaded, found

    model = load_packed(tmp_path, auto_class=Reporting)
    assert quantized_format(model) == LAYOUTS[layout].format and not report["unexpected_keys"]
    model.save_pretrained(tmp_path / "saved")
    assert_holds(model, expected)
    assert_holds(load_moe(tmp_path / "saved"), expected)


@pytest.mark.parametrize("name", slow_but(["deepseek_v3", "mixtral", "nemotron_h", "qwen3_5_moe"], "deepseek_v3"))
def test_families_with_shared_experts_other_names_or_no_gate(name, tmp_path):
    def chosen(key, tensor):
        return is_projection(key, tensor) and not tensor.shape[1] % 16

    model = build(name) if name == "mixtral" else tiny_stock(name, moe_intermediate_size=32)
    expected = publish("modelopt-nvfp4", tmp_path, model, chosen)
    assert_holds(load_moe(tmp_path), expected)


def test_kimi_has_its_settings_in_the_text_config_and_only_its_experts_in_int4(tmp_path):
    expected = publish("int4", tmp_path, tiny_vision_model("qwen3_5_moe", **SMALL), lambda key, _: ".experts." in key)
    config = read_json(tmp_path / "config.json")
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_json(tmp_path / "config.json", text_config=text, quantization_config=None)
    model = load_moe(tmp_path)
    assert quantized_format(model) == "int4"
    assert_holds(model, expected)


@pytest.mark.parametrize("name", slow_but(["gemma4", "qwen3_vl_moe"]))
def test_a_family_that_transformers_knows_only_stacked(name, tmp_path):
    (model := tiny_vision_model(name, moe_intermediate_size=64).bfloat16()).save_pretrained(
        tmp_path, save_original_format=False
    )
    expected = model.state_dict() | split_stacks(tmp_path, LAYOUTS["nvfp4"].encode)
    edit_json(tmp_path / "config.json", quantization_config=LAYOUTS["nvfp4"].settings)
    loaded = load_moe(tmp_path)
    assert quantized_format(loaded) == "nvfp4"
    assert_holds(loaded, expected)


@pytest.mark.parametrize("load", [load_packed, load_moe])
def test_settings_that_are_only_in_modelopts_own_file(load, tmp_path):
    expected = publish("modelopt-fp8", tmp_path, build("qwen3_moe", **SMALL))
    move_settings_to_modelopts_file(tmp_path)
    assert_holds(load(tmp_path), expected)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": ')
    with pytest.raises(OSError, match="hf_quant_config.json of .* is damaged"):
        load(tmp_path)


def test_experts_that_were_left_in_16_bits_stay_so_and_frozen(tmp_path):
    expected = publish("int4", tmp_path, chosen=lambda key, _: "1.mlp.experts" in key)
    model = load_packed(tmp_path, "int4")
    assert [weight.is_quantized for weight in expert_weights(model)] == [False, False, True, True]
    assert not any(getattr(module, name).requires_grad for _, module, name in expert_weights(model))
    assert_holds(model, expected)


def test_a_checkpoint_that_quantizes_only_its_cache_is_plain(tmp_path):
    (model := build("qwen3_moe", **SMALL)).save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}'
    )
    assert_holds(load_moe(tmp_path), model.state_dict())
    edit_json(tmp_path / "config.json", quantization_config=modelopt(None))
    assert_holds(load_moe(tmp_path), model.state_dict())


def drop(_):
    return None


UP = "layers.0.mlp.experts.2.up_proj"
DAMAGE = {
    "a matrix's scale": ("modelopt-nvfp4", f"{UP}.weight_scale_2", drop, f"lacks model.{UP}.weight_scale_2"),
    "its reciprocal": ("nvfp4", "o_proj.weight_global", drop, "lacks .*o_proj.weight_global_scale"),
    "scales": ("fp8-by-channel", f"{UP}.weight_scale", drop, f"lacks model.{UP}.weight_scale"),
    "codes": ("int4", f"{UP}.weight_packed", drop, f"lacks model.{UP}.weight"),
    "an expert": ("int4", UP, drop, "lacks part of model.layers.0.mlp.experts.gate_up_proj"),
    "a projection": ("int4", ".gate_proj", drop, "lacks part of model.layers.0.mlp.experts.gate_up_proj"),
    "a layer": ("int4", "down_proj", drop, "lacks part of model.layers.0.mlp.experts.down_proj"),
    "attention": ("nvfp4", "v_proj", drop, "lacks model.layers.0.self_attn.v_proj.weight"),
    "a grid": ("int4", f"{UP}.weight_scale", lambda t: t[:, [0, 0, 0]], r"weight_scale as bfloat16 \(32, 3\)"),
    "two factors": ("nvfp4", f"{UP}.weight_global", lambda t: t.repeat(2), r"weight_global_scale as float32 \(2,\)"),
    "INT8": ("fp8-by-channel", "q_proj.weight", lambda t: t.view(torch.int8), "q_proj has weight as int8"),
    "unlike experts": ("int4", f"{UP}.weight_scale", torch.Tensor.half, f"{UP}.weight is stored otherwise than"),
    "two formats": ("int4", "down_proj.weight_scale", torch.Tensor.half, "in one format, but these have int4"),
    "the config's width": ("fp8-by-channel", "down_proj", lambda t: t[:-8], r"matrix of \(56, 32\)"),
    "attention's width": ("fp8-by-channel", "o_proj", lambda t: t[:-8], r"\(56, 64\) for .*o_proj"),
    "stacks": ("fp8-by-channel", UP, lambda t: t[None], "holds all the experts"),
}


@pytest.mark.parametrize(("layout", "pattern", "change", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_checkpoint_that_does_not_match_its_config_is_refused(layout, pattern, change, message, tmp_path):
    publish(layout, tmp_path, build("qwen3_moe", **SMALL))
    damage(tmp_path, pattern, change)
    with pytest.raises(ValueError, match=message):
        load_packed(tmp_path)


@pytest.mark.parametrize("name", ["weight_zero_point", "weight_g_idx", "pre_quant_scale"])
def test_a_tensor_that_would_change_the_values_is_never_passed_over(name, tmp_path):
    publish("int4", tmp_path, build("qwen3_moe", **SMALL))
    add_tensors(tmp_path, {f"model.{UP}.{name}": torch.ones(32)})
    with pytest.raises(ValueError, match=f"stored with model.{UP}.{name}"):
        load_packed(tmp_path)


def test_settings_that_cannot_be_read_are_named_before_any_weight_is_read(tmp_path):
    build("qwen3_moe").config.save_pretrained(tmp_path)
    for settings, message in [
        (int4_settings(32, symmetric=False), "zero points"),
        (int4_settings(32, actorder="group"), "actorder: group"),
        (int4_settings(16), "group_size=16"),
        (int4_settings(32) | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (int4_settings(32) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed_tensors("int-quantized", type="int", num_bits=8, strategy="channel"), "type=int, num_bits=8"),
        (modelopt("W4A8_AWQ"), "as W4A8_AWQ"),
    ]:
        edit_json(tmp_path / "config.json", quantization_config=settings)
        with pytest.raises(ValueError, match=f"{message}.*Use the model's 16-bit source"):
            load_packed(tmp_path)
