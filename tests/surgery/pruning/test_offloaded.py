"""Pruning a model whose experts are offloaded, and pruning on a GPU."""

import copy

import pytest
import torch
from transformers import Qwen3MoeConfig

from hf_moe import find_moe, load_moe, offload_experts, prepare_moe, prune_experts, quantize_experts
from hf_moe.prepare import memory
from hf_moe.prepare.offload import offloaded_parameters
from hf_moe.prepare.offload.stream import ExpertStream
from hf_moe.surgery.pruning.calibration import calibrate
from hf_moe.surgery.pruning.cost import measure_costs
from hf_moe.surgery.pruning.criteria import output_error, rank_experts
from hf_moe.surgery.pruning.placement import placement_options
from hf_moe.surgery.pruning.shrinking import Shrinkage
from tests.helpers import random_ids, relative_error
from tests.surgery.pruning.models import BATCHES, logits, prune, save, stock

WIDE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 128, "num_hidden_layers": 3}
LABELLED = [batch | {"labels": batch["input_ids"]} for batch in BATCHES]


def frozen(format=None, dtype=torch.float32):
    model = prepare_moe(stock(**WIDE).to(dtype).requires_grad_(False))
    return quantize_experts(model, format) if format else model


@pytest.mark.parametrize("format", ["nf4", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_model_is_measured_and_pruned_as_a_resident_one_is(tmp_path, device, format):
    resident = frozen(format, torch.bfloat16 if device == "cuda" else torch.float32)
    offloaded, resident = offload_experts(copy.deepcopy(resident)).to(device), resident.to(device)
    trials = [(Shrinkage(resident, 6), rank_experts(calibrate(resident, BATCHES), groups=1).best(6))]
    _, pruned = costs = measure_costs(offloaded, LABELLED, trials)
    assert pruned.kl > 0 and costs == measure_costs(resident, LABELLED, trials)

    for model in (offloaded, resident):
        prune_experts(model, BATCHES, 6)
    on_host = offloaded_parameters(offloaded).values()
    assert {(len(weight), weight.is_cpu) for weight in on_host} == {(6, True)}
    assert device == "cpu" or all(weight.is_pinned() for weight in on_host)
    ids = random_ids(3, 20).to(device)
    with torch.no_grad():
        assert torch.equal(offloaded(ids).logits, resident(ids).logits)
    saved = load_moe(save(offloaded, tmp_path)).state_dict()
    assert all(torch.equal(saved[key], tensor.cpu()) for key, tensor in resident.state_dict().items())


def test_calibration_fetches_a_layer_once_for_each_batch_and_gives_it_back_after_an_error(monkeypatch):
    model, fetched, fetch = offload_experts(frozen()), [], ExpertStream.fetch
    before = logits(model)
    monkeypatch.setattr(ExpertStream, "fetch", lambda self, *args: fetched.append(args[0]) or fetch(self, *args))
    calibrate(model, BATCHES)
    assert fetched == [0, 1, 2] * len(BATCHES)

    with find_moe(model)[1].experts.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        prune_experts(model, BATCHES, 6)
    assert len(offloaded_parameters(model)) == 6 and torch.equal(logits(model), before)


def test_experts_are_offloaded_only_where_the_gpus_lack_room():
    qwen3_30b = Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, dtype=torch.bfloat16)

    def options(format, *gib):
        return placement_options(qwen3_30b, None, format, [each * memory.GIB for each in gib])

    assert options("nf4", 22) == options(None, 78, 78) == {"device_map": 0}
    assert options(None, 39, 39) == {"device_map": "auto"}
    # Its weights are 2.9 GiB, and 54 of experts. A layer of those is 1.1 GiB, and the sample is 1.8.
    assert options(None, 22, 22) == {"device_map": 0, "offload_experts": True, "keep_gib": pytest.approx(11, abs=0.5)}
    assert options("nf4", 8)["keep_gib"] == 0


@pytest.mark.gpu
def test_the_command_offloads_a_model_that_does_not_fit(tmp_path, monkeypatch, capsys):
    model = stock(**WIDE).bfloat16()
    _, resident = prune(save(model, tmp_path / "roomy/model"), "--keep", 6, "--expert_quantization", "nf4")
    assert "stream from the host" not in (printed := capsys.readouterr().out)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**20)
    _, offloaded = prune(save(model, tmp_path / "short/model"), "--keep", 6, "--expert_quantization", "nf4")
    notice, *lines = capsys.readouterr().out.splitlines()
    assert "stream from the host" in notice and offloaded == resident and lines[:5] == printed.splitlines()[:5]


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "nf4"])
def test_a_gpu_records_and_ranks_as_the_cpu_does(format):
    model, exact = frozen(format, torch.bfloat16), frozen(format)
    exact.load_state_dict(model.state_dict())
    masked = [batch | {"attention_mask": (torch.arange(50) < 45).expand(4, -1)} for batch in BATCHES]
    on_cpu = calibrate(exact, masked, sample_tokens=300)
    on_gpu = calibrate(model.cuda(), masked, sample_tokens=300)
    cpu_kept, gpu_kept = (rank_experts(records, groups=1).best(6) for records in (on_cpu, on_gpu))
    for layer, expected in on_cpu.items():  # In bfloat16 a few tokens choose other experts.
        assert on_gpu[layer].tokens.sum() == expected.tokens.sum() == 2 * 4 * 45 * expected.top_k
        assert relative_error(on_gpu[layer].norms.cpu(), expected.norms) < 0.05
        error = output_error(expected, cpu_kept[layer])
        assert output_error(on_gpu[layer], gpu_kept[layer]) == pytest.approx(error, rel=0.05)
