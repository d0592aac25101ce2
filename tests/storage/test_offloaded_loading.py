"""Loading with `offload_experts=True` gives the model of an ordinary load, and refuses what that refuses."""

import copy
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_moe import ExpertQuantizationConfig, MoEConfig, convert_to_moe, find_moe, load_moe, load_packed
from hf_moe.compat.loader import Loader
from hf_moe.prepare import placement
from hf_moe.prepare.offload import host_memory, loading, offloadable_parameters, offloaded_parameters
from hf_moe.prepare.quantization import quantized_format
from tests.helpers import perturb, random_ids, slow_but, tiny_model
from tests.prepare.checkpoints import KINDS, write_checkpoint
from tests.prepare.experts.models import build, lora_config
from tests.prepare.quantization.publishing import as_fp8, damage, is_projection, publish, publish_model
from tests.stock_models import served_types, tiny_stock
from tests.stock_vision_models import tiny_vision_model

GIB = 2**30
NF4 = {"quantization_config": ExpertQuantizationConfig("nf4")}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def parts(monkeypatch):
    """Have the experts read one at a time, and list what each of those reads asks for."""
    asked, load_rows = [], Loader.load_rows
    monkeypatch.setattr(placement, "LEAST_PART_BYTES", 0)
    monkeypatch.setattr(Loader, "load_rows", lambda *arguments: asked.append(arguments[1]) or load_rows(*arguments))
    return asked


def assert_same_model(offloaded, resident):
    torch.testing.assert_close(offloaded.state_dict(), resident.state_dict(), rtol=0, atol=0, check_device=False)
    assert type(offloaded) is type(resident) and offloaded.config.to_dict() == resident.config.to_dict()
    ids = random_ids().to(resident.device) % 64
    with torch.no_grad():  # The CPU rounds differently with weights that lie unaligned in a mapped file.
        torch.testing.assert_close(*(model(ids, use_cache=False).logits for model in (offloaded, resident)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_checkpoint_loads_an_expert_at_a_time(kind, device, parts, tmp_path):
    options = write_checkpoint(kind, tmp_path) | {"device_map": device}
    model = load_moe(tmp_path, offload_experts=True, **options)
    sites, on_host = find_moe(model), offloaded_parameters(model)
    assert len(parts) == sum(site.num_experts for site in sites)
    assert len(on_host) == sum(len(offloadable_parameters(site.experts)) for site in sites)
    assert all(weight.is_cpu and (device == "cpu" or weight.is_pinned()) for weight in on_host.values())
    assert {weight.device.type for key, weight in model.named_parameters() if key not in on_host} == {device}
    assert_same_model(model, load_moe(tmp_path, **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", served_types())
def test_every_family_is_read_by_expert(name, parts, tmp_path):
    tiny_stock(name).save_pretrained(tmp_path)
    model = load_moe(tmp_path, offload_experts=True, device_map="cpu")
    assert len(parts) == sum(site.num_experts for site in find_moe(model))
    assert_same_model(model, load_moe(tmp_path))


@pytest.mark.parametrize("device", DEVICES)
def test_load_packed_rounds_to_another_format_as_it_reads(device, parts, tmp_path):
    """One weight of the experts is stored in 16 bits, and is rounded too."""

    def is_in_fp8(key, tensor):
        return is_projection(key, tensor) and not re.search(r"layers\.1\..*experts.*down_proj", key)

    publish_model(build("qwen3_moe"), tmp_path, as_fp8, is_in_fp8)
    for format in (None, "nf4"):
        model = load_packed(tmp_path, format, offload_experts=True, device_map=device)
        assert quantized_format(model) == model.config.quantization_config.format == (format or "fp8")
        assert_same_model(model, load_packed(tmp_path, format, device_map=device))
    assert len(parts) == 2 * 8


def test_no_mapping_of_a_file_outlives_the_experts_that_were_read_through_it(parts, monkeypatch, tmp_path):
    """The pages of a mapping count as the process's memory. One holds the other weights, and one the last part."""
    mappings, load_rows = [], Loader.load_rows

    def count_and_load(*arguments):
        mappings.append(Path("/proc/self/maps").read_text().count(str(tmp_path)))
        load_rows(*arguments)

    monkeypatch.setattr(Loader, "load_rows", count_and_load)
    build("gpt_oss").save_pretrained(tmp_path)
    load_moe(tmp_path, offload_experts=True, device_map="cpu")
    assert len(mappings) == 8 and set(mappings) <= {1, 2}


def test_the_text_model_of_a_vision_checkpoint(parts, tmp_path):
    tiny_vision_model("qwen3_5_moe", moe_intermediate_size=32).save_pretrained(tmp_path)
    options = {"format": "fp8", "auto_class": AutoModelForCausalLM, "device_map": "cpu"}
    assert_same_model(load_packed(tmp_path, offload_experts=True, **options), load_packed(tmp_path, **options))
    assert parts


def test_a_pickled_checkpoint_and_one_that_is_not_mapped(parts, tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    expected = copy.deepcopy(load_moe(tmp_path))
    assert_same_model(load_moe(tmp_path, offload_experts=True, device_map="cpu", disable_mmap=True), expected)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_same_model(load_moe(tmp_path, offload_experts=True, device_map="cpu"), expected)
    assert len(parts) == 2 * 8


@pytest.mark.gpu
def test_kept_layers_go_straight_to_the_gpu(monkeypatch, tmp_path):
    pinned, pinned_empty = [], loading.pinned_empty
    monkeypatch.setattr(loading, "pinned_empty", lambda *a, **k: pinned.append(pinned_empty(*a, **k)) or pinned[-1])
    options = write_checkpoint("saved quantized", tmp_path)
    resident = load_moe(tmp_path, device_map="cuda", **options)
    layer = sum(weight.nbytes for weight in find_moe(resident)[0].experts.parameters())
    model = load_moe(tmp_path, offload_experts=True, keep_gib=layer / GIB, **options)
    kept, streamed = ({weight.device.type for weight in site.experts.parameters()} for site in find_moe(model))
    assert (kept, streamed) == ({"cuda"}, {"cpu"})
    assert {weight.data_ptr() for weight in offloaded_parameters(model).values()} == {t.data_ptr() for t in pinned}
    assert_same_model(model, resident)


@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_trains_on_the_loaded_model_and_opens_offloaded(device, tmp_path):
    build("mixtral").save_pretrained(tmp_path / "base")
    options = {"offload_experts": True, "device_map": device}
    new = lora_config(build("mixtral"), init_lora_weights=False)
    model = load_moe(tmp_path / "base", peft_config=new, **options, **NF4)
    ids = random_ids().to(device) % 64
    model.train()(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    opened = load_moe(tmp_path / "adapter", **options)
    assert len(offloaded_parameters(opened)) == 8
    assert_same_model(opened, load_moe(tmp_path / "adapter", device_map=device))
    with pytest.raises(ValueError, match="is an adapter already"):
        load_moe(tmp_path / "adapter", peft_config=new)


@pytest.mark.parametrize("kind", slow_but(list(KINDS), "quantized on load"))
def test_host_memory_is_asked_for_the_offloaded_layers_alone_and_before_reading(kind, parts, monkeypatch, tmp_path):
    options = write_checkpoint(kind, tmp_path) | {"offload_experts": True, "device_map": "cpu"}
    sites = find_moe(load_moe(tmp_path, **options))
    layer = sum(weight.nbytes for weight in offloadable_parameters(sites[0].experts).values())
    parts.clear()
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: layer * len(sites) - 1)
    with pytest.raises(MemoryError, match="more of host memory"):
        load_moe(tmp_path, **options)
    assert not parts
    model = load_moe(tmp_path, keep_gib=layer / GIB, **options)
    assert sum(weight.nbytes for weight in offloaded_parameters(model).values()) == layer * (len(sites) - 1)


DAMAGE = {
    "an expert is missing": ("layers.1.mlp.experts.2.", lambda _: None),
    "one expert is narrow": ("layers.1.mlp.experts.2.down_proj.weight", lambda weight: weight[:1]),
    "all are narrow": ("down_proj.weight", lambda weight: weight[:1]),
    "all gates are narrow": ("gate_proj.weight", lambda weight: weight[:, :32]),
}


@pytest.mark.parametrize("stored", slow_but(["plain", "quantized on load", "published"], "quantized on load"))
@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_checkpoint_is_refused(fault, stored, parts, tmp_path):
    publish("qwen3_moe", tmp_path) if stored == "published" else build("qwen3_moe").save_pretrained(tmp_path)
    damage(tmp_path, *DAMAGE[fault])
    with pytest.raises(ValueError, match=r"experts.*(download it again|16-bit source)"):
        load_moe(tmp_path, offload_experts=True, **NF4 if stored == "quantized on load" else {})


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(OSError, match="are damaged"):
        load_moe(tmp_path, offload_experts=True)


def test_a_checkpoint_of_the_trained_weights_alone_loads_and_low_rank_experts_are_refused(parts, tmp_path):
    tiny_model().save_pretrained(tmp_path / "dense")
    for name, rank in {"full": None, "low-rank": 2}.items():
        dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
        model = convert_to_moe(dense, MoEConfig(num_experts=4, freeze_dense=True, expert_rank=rank))
        perturb(model).save_pretrained(tmp_path / name, trained_only=True)
    assert_same_model(load_moe(tmp_path / "full", offload_experts=True, device_map="cpu"), load_moe(tmp_path / "full"))
    assert parts
    with pytest.raises(ValueError, match="only stacked feed-forward experts stream"):
        load_moe(tmp_path / "low-rank", offload_experts=True)


def test_arguments_that_cannot_apply_are_refused_before_reading(parts, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    for options, message in [
        ({"offload_experts": True, "device_map": "auto"}, "device_map='auto' spreads the model"),
        ({"offload_experts": True, "expert_parallel_size": 2}, "both place the experts"),
        ({"offload_experts": True, "keep_gib": -1}, "keep_gib=-1 must be a number"),
        ({"offload_experts": "auto"}, "must be True or False"),
        ({"keep_gib": 2}, "keep_gib=2 has no effect without offload_experts"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            load_moe(tmp_path, **options)
    with pytest.raises(ValueError, match="needs a format"):
        load_packed(tmp_path, offload_experts=True)
    assert not parts
