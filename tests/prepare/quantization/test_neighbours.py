"""Quantized experts among code that does not know them: `load_state_dict`, PEFT, and programs without hf_moe."""

import copy
import gc
import io
import json
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM

from hf_moe import dequantize_experts, load_packed, prepare_moe, quantize_experts
from hf_moe.prepare.quantization import without_quantization
from tests.kernels.cases import assert_identical
from tests.prepare.experts.models import adapt, build, experts_of


def in_format(format):
    return quantize_experts(build("mixtral"), format) if format else build("mixtral")


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("source", "target"), [("fp8", None), (None, "fp8"), ("nf4", None), (None, "nf4"), ("nf4", "mxfp4"), ("fp8", "nf4")]
)
def test_a_state_dict_in_another_format_is_refused_and_no_expert_changes(source, target):
    model, state = in_format(target), copy.deepcopy(in_format(source).state_dict())
    before = {key: tensor.clone() for key, tensor in experts_of(model).state_dict().items()}
    with pytest.raises((ValueError, RuntimeError), match="Call hf_moe.quantize_experts or|size mismatch"):
        model.load_state_dict(state, strict=False)
    assert_identical(before, experts_of(model).state_dict())


def test_codes_from_a_file_load_only_into_their_own_format():
    state, model = through_a_file(in_format("fp8").state_dict()), in_format("fp8")
    experts_of(model).down_proj.data.zero_()
    model.load_state_dict(state)
    assert_identical(state, model.state_dict())
    with pytest.raises(ValueError, match="holds model.layers.0.mlp.experts.gate_up_proj unquantized"):
        dequantize_experts(model).load_state_dict(state, strict=False)


def test_experts_that_peft_trains_as_a_copy_are_saved(tmp_path):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["experts"])
    prepare_moe(get_peft_model(build("qwen3_moe"), config)).save_pretrained(tmp_path)
    assert any(key.endswith("experts.down_proj") for key in load_file(tmp_path / "adapter_model.safetensors"))


def test_transformers_own_dequantize_and_del_work_on_a_loaded_model(tmp_path):
    in_format("fp8").save_pretrained(tmp_path)
    plain = load_packed(tmp_path).dequantize()
    assert_identical(plain.state_dict(), dequantize_experts(in_format("fp8")).state_dict())
    assert "hf_moe" not in plain.config.to_json_string()

    model = load_packed(tmp_path)
    gc.collect()
    codes = weakref.ref(experts_of(model).down_proj)
    del model
    assert codes() is None  # so no reference cycle holds the card's memory


def adapter_gradients(model):
    model, ids = adapt(model).train(), torch.arange(2, 26)[None]
    model(ids, labels=ids, use_cache=False).loss.backward()
    return [parameter.grad.clone() for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("format", ["nf4", "fp8"])
def test_prepare_model_for_kbit_training_does_what_it_does_under_bitsandbytes(format):
    model = quantize_experts(build("mixtral").bfloat16(), format)
    assert not model.is_loaded_in_8bit  # or TRL would cast the adapters to bfloat16
    expected = adapter_gradients(copy.deepcopy(model).to(torch.float32))
    model = prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing and model.model.norm.weight.dtype == torch.float32
    torch.testing.assert_close(adapter_gradients(model), expected)
    assert not prepare_model_for_kbit_training(dequantize_experts(in_format(format))).is_gradient_checkpointing


WITHOUT_HF_MOE = """
import sys, torch, transformers

folder, load = sys.argv[1], transformers.AutoModelForCausalLM.from_pretrained
try:
    load(folder)
except ValueError as error:
    print(error)
assert "hf_moe" not in sys.modules
with torch.no_grad():
    torch.save(load(folder, trust_remote_code=True)(torch.arange(16)[None]).logits, f"{folder}/logits.pt")
"""


@pytest.mark.slow
def test_a_program_that_never_imports_hf_moe_is_refused_or_gets_the_model_with_trust_remote_code(tmp_path):
    (model := in_format("fp8")).save_pretrained(tmp_path)
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", WITHOUT_HF_MOE, tmp_path]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert 'experts_implementation="hf_moe"' in printed
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), model(torch.arange(16)[None]).logits)


@pytest.mark.parametrize("format", ["nf4", "mxfp4", "nvfp4", "fp8"])
def test_the_stub_opens_transformers_own_classes_and_goes_when_the_experts_are_plain(format, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    pickle.loads(pickle.dumps(in_format(format))).save_pretrained(tmp_path / "quantized")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "quantized", trust_remote_code=True)
    assert list((tmp_path / "modules").rglob("modeling_hf_moe.py"))  # so the stub did run
    assert type(model) is MixtralForCausalLM and not model.is_remote_code() and MixtralConfig._auto_class is None
    assert_identical(model.state_dict(), in_format(format).state_dict())

    dequantize_experts(model).save_pretrained(tmp_path / "plain")
    quantized, plain = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("quantized", "plain"))
    assert without_quantization(quantized) == plain and not list((tmp_path / "plain").glob("*.py"))
    assert "hf_moe" not in json.dumps(plain)


def test_a_converted_model_keeps_its_own_stub(tmp_path):
    quantize_experts(build("gpt2"), "nf4").save_pretrained(tmp_path)
    assert (
        "AutoModelForCausalLM" in without_quantization(json.loads((tmp_path / "config.json").read_text()))["auto_map"]
    )
    assert 'CONFIG_MAPPING["hf_moe_gpt2"]' in (tmp_path / "modeling_hf_moe.py").read_text()
    assert_identical(load_packed(tmp_path).state_dict(), quantize_experts(build("gpt2"), "nf4").state_dict())
