"""What PEFT, the Trainer and TRL do to a model later is noticed by that model alone, with no global hook."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import inject_adapter_in_model
from transformers import Trainer
from transformers.core_model_loading import revert_weight_conversion
from trl.generation.vllm_generation import VLLMGeneration

from hf_moe import LoadBalancingCallback, dequantize_experts, find_moe, prepare_moe, quantize_experts
from hf_moe.compat import trainer as attaching
from hf_moe.prepare.lora.wrapper import ParamWrapper
from tests.helpers import text_rows, tiny_moe, tiny_trainer
from tests.prepare.experts.models import adapt, build, lora_config

MODELS = {
    "prepared": lambda: prepare_moe(build("mixtral")),
    "copied": lambda: copy.deepcopy(prepare_moe(build("mixtral"))),
    "quantized": lambda: quantize_experts(build("mixtral"), "nf4"),
    "converted": lambda: build("gpt2"),
}
ADAPTERS = {
    "get_peft_model": adapt,
    "inject_adapter_in_model": lambda model: inject_adapter_in_model(lora_config(model), model),
    "add_adapter": lambda model: model.add_adapter(lora_config(model)) or model,
}


def test_importing_installs_no_hook_on_all_modules():
    script = """
from torch.nn.modules import module
import hf_moe
registries = {name: hooks for name, hooks in vars(module).items() if name.startswith("_global_")}
assert "_global_module_registration_hooks" in registries and not any(registries.values()), registries
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_another_models_adapters_are_left_to_peft():
    adapt(prepare_moe(build("mixtral")))
    assert type(find_moe(adapt(build("mixtral")))[0].module.experts) is not ParamWrapper


@pytest.mark.parametrize("add", ADAPTERS.values(), ids=ADAPTERS)
@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_that_comes_later_is_fused_before_anything_else_is_called(name, add):
    model = MODELS[name]()
    layers = [site.module for site in find_moe(model)]
    add(model)
    assert {type(wrapper) for layer in layers for wrapper in (layer.experts, layer.experts.base_layer)} == {
        ParamWrapper
    }


def weights_for_vllm(model):
    generation = object.__new__(VLLMGeneration)  # its constructor would start vLLM
    generation.model = model
    generation._dist = SimpleNamespace(is_fsdp=False, gather_params=lambda _: torch.no_grad())
    return dict(generation._iter_named_params())


@pytest.mark.parametrize("format", ["fp8", "nf4", "mxfp4"])
@pytest.mark.parametrize("targets", [{}, {"target_modules": ["q_proj"], "target_parameters": []}], ids=["experts", "q"])
def test_trl_is_refused_quantized_experts_for_vllm_and_gets_merged_weights_once_they_are_expanded(format, targets):
    model = adapt(quantize_experts(build("qwen3_moe"), format), **targets)
    with pytest.raises(ValueError, match="cannot send quantized experts to vLLM.*dequantize_experts"):
        weights_for_vllm(model)
    dequantize_experts(model)
    sent = weights_for_vllm(model)
    expected = dict((merged := model.merge_and_unload()).named_parameters())
    if hasattr(VLLMGeneration, "_iter_model_params"):  # From 1.21 on, TRL sends them in the checkpoint's layout.
        expected = revert_weight_conversion(merged, expected)
    torch.testing.assert_close(sent, expected)


def test_a_trainer_that_attaches_itself_is_not_looked_for(tmp_path, monkeypatch):
    class Attached(attaching.AttachesItself, Trainer):
        pass

    def weights_after_a_step(cls):
        trainer = tiny_trainer(tiny_moe(load_balancing_coef=1.0), text_rows(), tmp_path, trainer=cls, **smoothing)
        trainer.add_callback(callback := LoadBalancingCallback())
        trainer.train()
        assert trainer.callback_handler.callbacks[0] is callback
        return trainer.model.state_dict()

    smoothing = {"label_smoothing_factor": 0.1}  # the routers' losses then have no way in but through the Trainer
    expected = weights_after_a_step(Trainer)
    monkeypatch.setattr(attaching, "running_trainer", lambda: None)
    torch.testing.assert_close(weights_after_a_step(Attached), expected)
