"""Exports to and from the layouts of compressed-tensors and ModelOpt, and DeepSeek-V4's."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hf_moe import ExpertQuantizationConfig, dequantize_experts, load_moe, quantize_experts
from hf_moe.cli import main
from hf_moe.prepare.quantization import quantized_format
from hf_moe.prepare.quantization.toolkits.settings import WRITTEN_FORMATS
from tests.helpers import relative_error, slow_but, tiny_tokenizer
from tests.prepare.experts.models import build
from tests.prepare.quantization.publishing import BLOCK_FP8, as_deepseek_v4, publish_model
from tests.prepare.quantization.toolkits import LAYOUTS, WIDTHS, move_settings_to_modelopts_file, publish, split_stacks
from tests.stock_models import tiny_stock
from tests.stock_vision_models import tiny_vision_model
from tests.surgery.export.runs import (
    changed_keys,
    edit_json,
    export,
    logits,
    read_json,
    same_bits,
    save_base,
    share_kept,
    stored,
    train,
)
from tests.surgery.pruning.models import prune

in_float32 = partial(load_moe, dtype=torch.float32)


def small_model(**changes):
    return build("qwen3_moe", **WIDTHS | {"num_hidden_layers": 1, "vocab_size": len(tiny_tokenizer())} | changes)


def values(folder):
    return dequantize_experts(in_float32(folder)).state_dict()


def merged(adapted):
    return dequantize_experts(adapted).merge_and_unload().state_dict()


def assert_on_the_same_grid(before, written):
    """A small change moves few values. Under new scales hardly any but the zeros would stay."""
    assert all(torch.isclose(written[key], old).float().mean() > 0.7 for key, old in before.items())


def layout_of(folder):
    return {key: (tensor.dtype, tensor.shape) for key, tensor in stored(folder).items()}


@pytest.mark.parametrize("layout", slow_but(list(LAYOUTS), "nvfp4"))
def test_a_small_adapter_survives_in_the_bases_own_layout(layout, tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    publish(layout, base, small_model())
    adapted = train(base, adapter, std=2e-3, load=in_float32)
    export(adapter, out, "--quantize", LAYOUTS[layout].format.partition("_")[0])
    assert layout_of(out) == layout_of(base)
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes()

    before, after, written = values(base), merged(adapted), values(out)
    assert 0.98 < share_kept(before, after, written) < 1.05
    assert_on_the_same_grid(before, written)
    assert not [key for key in changed_keys(base, out) if re.search("input|scale_2|global|k_scale|[kvo]_proj", key)]


@pytest.mark.parametrize("layout", slow_but(["nvfp4", "modelopt-nvfp4", "int4", "fp8-by-channel", "modelopt-fp8"]))
def test_weights_that_outgrow_their_scales_get_new_ones(layout, tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    publish(layout, base, small_model())
    adapted = train(base, adapter, std=0.3, load=in_float32, target_modules=[])
    export(adapter, out, "--quantize", LAYOUTS[layout].format)
    after, written = merged(adapted), values(out)
    assert all(relative_error(written[key], after[key]) < (0.04 if "fp8" in layout else 0.13) for key in after)


@pytest.mark.parametrize(
    "layout", slow_but(["nvfp4", "modelopt-nvfp4", "int4", "int4-in-128", "fp8-by-channel"], "int4")
)
def test_the_commands_train_and_export_what_was_published(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(layout, Path("base"), small_model())
    tiny_tokenizer().save_pretrained("base")
    Path("text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(50)))
    flags = "--use_peft --use_cpu --dtype float32 --max_length 32 --max_steps 3 --learning_rate 1e-2 --output_dir tuned"
    main(["train", "--model_name_or_path", "base", "--dataset_name", "text.txt", *flags.split()])
    tuned = load_moe("tuned")
    assert quantized_format(tuned) == LAYOUTS[layout].format
    assert relative_error(logits(tuned), logits(in_float32("base"))) > 0.01

    export("tuned", plain := Path("plain"), "--dtype", "float32")
    assert relative_error(logits(plain), logits(tuned)) < 1e-4
    assert all(key.endswith(".weight") for key in stored(plain))
    assert "quantization_config" not in read_json(plain / "config.json")
    export("tuned", "small", "--quantize", LAYOUTS[layout].format)
    assert layout_of(Path("small")) == layout_of(Path("base"))


@pytest.mark.parametrize("format", slow_but(list(WRITTEN_FORMATS)))
def test_an_adapter_on_experts_that_training_quantized_is_written_on_their_grid(format, tmp_path):
    base, adapter, out = save_base(tmp_path / "base", width=128), tmp_path / "adapter", tmp_path / "out"
    load = partial(AutoModelForCausalLM.from_pretrained, quantization_config=ExpertQuantizationConfig(format))
    adapted = train(base, adapter, std=1e-3, load=load, target_modules=[])
    export(adapter, out, "--quantize", format)
    assert quantized_format(load_moe(out)) == format

    before, after, written = dequantize_experts(load(base)).state_dict(), merged(adapted), values(out)
    assert 0.98 < share_kept(before, after, written) < 1.05
    assert_on_the_same_grid(before, written)
    settings, tensors = read_json(out / "config.json")["quantization_config"], stored(out)
    assert {"lm_head", "model.layers.1.mlp.gate", "model.layers.1.self_attn.q_proj"} < {*settings["ignore"]}
    assert not any("experts" in name for name in settings["ignore"])
    for key in filter(lambda key: key.endswith("gate_proj.weight_scale_2"), tensors):  # vLLM reads only one
        assert torch.equal(tensors[key], tensors[key.replace("gate_proj", "up_proj")])


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_a_model_that_hf_moe_saved_quantized_is_pruned_and_exported_with_its_values(format, tmp_path):
    quantize_experts(small_model(), format).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    pruned, kept = prune(base, "--keep", 2)
    export(pruned, out := tmp_path / "out")
    ((layer, numbers),) = kept.items()
    key = f"{layer}.experts.gate_up_proj"
    assert torch.equal(AutoModelForCausalLM.from_pretrained(out).state_dict()[key], values(base)[key][numbers])


def test_modelopts_own_file_follows_the_weights(tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    publish("modelopt-nvfp4", base, small_model())
    move_settings_to_modelopts_file(base)
    adapted = train(base, adapter, load=in_float32, target_parameters=[])
    export(adapter, out)
    plain = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    assert {*read_json(out / "hf_quant_config.json")["quantization"]["exclude_modules"]} == {"lm_head", *plain}
    assert {key for key in stored(out) if key.startswith(plain[1])} == {f"{plain[1]}.weight", f"{plain[1]}.k_scale"}
    assert all(same_bits(stored(out)[key], tensor) for key, tensor in stored(base).items() if ".experts." in key)
    assert relative_error(logits(in_float32(out)), logits(adapted)) < 0.02  # the plain ones are in bfloat16

    export(adapter, out, "--overwrite", "--quantize", "int4")
    assert not (out / "hf_quant_config.json").exists() and quantized_format(load_moe(out)) == "int4"


def test_new_nvfp4_has_modelopts_layout_which_transformers_does_not_misread(tmp_path):
    publish("modelopt-fp8", base := tmp_path / "base", small_model(moe_intermediate_size=32))
    move_settings_to_modelopts_file(base)
    export(base, out := tmp_path / "out", "--quantize", "nvfp4")
    assert {key.split("up_proj.")[1]: each for key, each in layout_of(out).items() if ".3.up_proj" in key} == {
        "weight": (torch.uint8, (32, 64)),
        "weight_scale": (torch.float8_e4m3fn, (32, 8)),
        "weight_scale_2": (torch.float32, ()),
    }
    stated, own = read_json(out / "config.json")["quantization_config"], read_json(out / "hf_quant_config.json")
    expected = {"quant_algo": "W4A16_NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
    assert own["quantization"] == expected | {"exclude_modules": stated["ignore"]}
    with pytest.raises(RuntimeError, match="mismatched_sizes|conversion"):
        AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize("layout", slow_but(["modelopt-nvfp4", "nvfp4", "int4", "fp8-by-channel"], "modelopt-nvfp4"))
def test_pruning_moves_each_expert_with_all_its_tensors(layout, tmp_path):
    publish(layout, base := tmp_path / "base", small_model(moe_intermediate_size=32))
    tiny_tokenizer().save_pretrained(base)
    if layout.startswith("modelopt"):
        move_settings_to_modelopts_file(base)
    out, kept = prune(base, "--keep", 2, "--dtype", "float32")
    (numbers,), before, after = kept.values(), stored(base), stored(out)
    assert after.keys() == {key for key in before if not re.search(r"experts\.[23]", key)}
    for key in filter(lambda key: not key.endswith("mlp.gate.weight"), after):
        old_key = re.sub(r"(?<=experts\.)\d", lambda found: str(numbers[int(found[0])]), key)
        assert same_bits(after[key], before[old_key]), key
    assert quantized_format(load_moe(out)) == LAYOUTS[layout].format


@pytest.mark.slow
def test_stacks_that_a_toolkit_has_split_are_whole_again_when_they_are_plain(tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    tiny_vision_model("gemma4", moe_intermediate_size=64).save_pretrained(base)
    plain_keys = stored(base).keys()
    split_stacks(base, LAYOUTS["nvfp4"].encode)
    edit_json(base / "config.json", quantization_config=LAYOUTS["nvfp4"].settings)
    adapted = train(base, adapter, load=load_moe, target_modules=[])
    export(adapter, out)
    assert stored(out).keys() == plain_keys
    assert relative_error(logits(AutoModelForImageTextToText.from_pretrained(out)), logits(adapted)) < 1e-4
    export(adapter, out, "--overwrite", "--quantize", "nvfp4")
    assert layout_of(out) == layout_of(base)


@pytest.mark.slow
def test_deepseek_v4_is_written_as_it_was_published(tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    settings = BLOCK_FP8 | {"scale_fmt": "ue8m0", "activation_scheme": "dynamic", "fmt": "e4m3"}
    publish_model(tiny_stock("deepseek_v4", moe_intermediate_size=128), base, as_deepseek_v4, config=settings)
    edit_json(base / "config.json", expert_dtype="fp4")
    adapted = train(base, adapter, std=2e-3, load=in_float32, target_modules=[])
    export(adapter, out, "--quantize", "mxfp4")
    assert layout_of(out) == layout_of(base) and all(".experts." in key for key in changed_keys(base, out))
    assert 0.98 < share_kept(values(base), merged(adapted), values(out)) < 1.05

    export(adapter, plain := tmp_path / "plain")
    export(plain, out, "--overwrite", "--quantize", "mxfp4")
    assert {key: each for key, each in layout_of(out).items() if ".experts." in key}.items() <= layout_of(base).items()
    assert quantized_format(load_moe(out)) == "mxfp4"


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [("granitemoe", "nvfp4", "loads no granitemoe model with experts in nvfp4"), ("mixtral", "int4_g128", "of 128")],
)
def test_a_layout_that_nothing_could_load_is_refused(name, format, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        export(save_base(tmp_path / "base", name), tmp_path / "out", "--quantize", format)
