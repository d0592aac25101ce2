"""The export of a LoRA run on each of Transformers' own MoE language models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

from hf_moe import quantize_experts
from tests.helpers import relative_error, slow_but
from tests.stock_models import served_types
from tests.surgery.export.runs import export, logits, same_bits, save_base, stored, train

TYPES = sorted({AutoConfig.for_model(name).get_text_config().model_type for name in served_types()})
QUICK = ("granitemoe", "nemotron_h")


def linear_layers(folder):
    """Return the names of the plain linear layers in the blocks, except those that are never called."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    names = [name for name, module in model.base_model.named_modules() if type(module) is torch.nn.Linear]
    return [
        name for name in names if "layers." in name and not name.endswith(("out_proj", "dt_proj", "gate", "classifier"))
    ]


@pytest.mark.parametrize("format", [None, pytest.param("mxfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_but(TYPES, *QUICK))
def test_it_has_the_trained_logits_and_all_of_the_bases_tensors(tmp_path, name, format):
    base, adapter, out = save_base(tmp_path / "base", name), tmp_path / "adapter", tmp_path / "out"

    def load(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        return quantize_experts(model, format) if format else model

    adapted = train(base, adapter, load=load, target_modules=linear_layers(base))
    export(adapter, out)
    assert relative_error(logits(out), logits(adapted)) < 1e-4 < 1e-3 < relative_error(logits(base), logits(adapted))
    before, after = stored(base), stored(out)
    assert {key: w.shape for key, w in after.items()} == {key: w.shape for key, w in before.items()}
    assert all(same_bits(before[key], after[key]) for key in before if before[key].ndim == 1)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("name", TYPES)
def test_transformers_loads_each_quantized_export_that_is_not_refused(tmp_path, name, format):
    base, out = save_base(tmp_path / "base", name), tmp_path / "out"
    try:
        export(base, out, "--quantize", format)
    except SystemExit as refusal:
        assert "Transformers loads no" in str(refusal) and name not in ("qwen3_moe", "granitemoe", "deepseek_v3")
        return
    # Where Triton is installed, Transformers would ask the Hub for kernels to run gpt-oss in MXFP4.
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if (name, format) == ("gpt_oss", "mxfp4") else {}
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    quantized = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, **options)
    for key, weight in plain.state_dict().items():
        rounded = quantized.state_dict()[key]
        assert torch.equal(rounded, weight) or relative_error(rounded, weight) < {"fp8": 0.05, "mxfp4": 0.15}[format], (
            key
        )
