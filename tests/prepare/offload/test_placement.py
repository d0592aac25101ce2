"""Where `offload_experts` puts each weight, what later happens to the model, and what is refused."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from hf_moe import dequantize_experts, find_moe, load_moe, offload_experts, quantize_experts
from hf_moe.kernels.runtime import driver
from hf_moe.prepare import memory
from hf_moe.prepare.offload import host_memory, kept_layers, offloaded_parameters, pinned_empty
from tests.helpers import tiny_moe
from tests.prepare.experts.models import adapt, build
from tests.prepare.offload.models import are_equal, batch, pair, resident, step

GIB = 2**30


@pytest.mark.parametrize(
    ("keep_gib", "kept"), [(0, set()), (0.9, set()), (2.5, {0, 4}), (6, {0, 1, 2, 4, 5, 6}), (99, {*range(8)})]
)
def test_kept_layers_are_spread_evenly(keep_gib, kept):
    assert kept_layers([GIB] * 8, keep_gib) == kept


def test_calling_again_moves_layers_both_ways(device):
    offloaded, plain = pair(device)
    for keep_gib, streamed in [(1, 0), (120_000 / GIB, 3), (0, 5)]:
        assert len(offloaded_parameters(offload_experts(offloaded, keep_gib))) == 4 * streamed
        assert are_equal(step(offloaded), step(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("starts_on", ["cpu", "cuda"])
def test_only_the_experts_stay_on_the_host(starts_on):
    model = offload_experts(resident("cuda").to(starts_on)).cuda()
    on_host = {key for key, weight in model.named_parameters() if weight.is_cpu}
    assert on_host == offloaded_parameters(model).keys() and len(on_host) == 20
    assert all(weight.is_pinned() for weight in offloaded_parameters(model).values())


def test_an_adapter_may_be_added_afterwards(device):
    bases = [quantize_experts(build("qwen3_moe", num_hidden_layers=3), "nf4").to(device) for _ in range(2)]
    offload_experts(bases[0])
    assert are_equal(*(step(adapt(base).train())[:1] for base in bases))


@pytest.mark.parametrize(
    "change", [lambda m: quantize_experts(m, "nf4"), lambda m: m.half(), lambda m: m.load_state_dict(_doubled(m))]
)
def test_weights_that_change_afterwards_are_streamed_as_they_now_are(device, change):
    models = pair(device, format=None, layers=2)
    for model in models:
        step(model)
        change(model)
    if len({weight.device for model in models for weight in model.parameters()}) > 1:
        models[0].load_state_dict(models[1].state_dict())  # A CPU may round a tie otherwise than a GPU.
    assert are_equal(*map(step, models))


def _doubled(model):
    return {key: 2 * value for key, value in model.state_dict().items()}


def test_dequantized_experts_stay_offloaded(device):
    models = [dequantize_experts(model) for model in pair(device, layers=2)]
    assert are_equal(*map(step, models))
    assert all(weight.is_cpu for weight in offloaded_parameters(models[0]).values())


def test_a_saved_model_opens_as_an_ordinary_one(device, tmp_path):
    model = quantize_experts(build("qwen3_moe"), "nf4").to(device)
    expected = {key: value.cpu().clone() for key, value in model.state_dict().items()}
    offload_experts(model)(**batch(model))
    model.save_pretrained(tmp_path)
    loaded = load_moe(tmp_path, device_map="cpu")
    assert not offloaded_parameters(loaded)
    assert are_equal([*expected.values()], [loaded.state_dict()[key] for key in expected])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_streams_its_own_weights(device, duplicate):
    model = offload_experts(build("mixtral").requires_grad_(False)).to(device)
    expected, copied = model(**batch(model)).loss, duplicate(model)
    for weight in offloaded_parameters(model).values():
        weight.zero_()
    assert torch.equal(copied.to(device)(**batch(model)).loss, expected)
    assert all(weight.is_cpu for weight in offloaded_parameters(copied).values())


def test_deleting_the_model_frees_its_experts_at_once(device):
    model = offload_experts(build("mixtral").requires_grad_(False)).to(device)
    model(**batch(model))
    storage = weakref.ref(find_moe(model)[0].experts.down_proj.untyped_storage())
    gc.collect()
    gc.disable()
    try:
        del model
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "keep_gib", "message"),
    [
        (lambda: build("mixtral"), 0, "GiB of its experts are trainable. Quantize or freeze"),
        (lambda: tiny_moe(expert_rank=2), 0, "its experts are LowRankExperts"),
        (resident, -1, "keep_gib=-1 must be a number of GiB"),
        (resident, "2", "keep_gib='2' must be a number of GiB"),
        (resident, float("nan"), "keep_gib=nan must be a number of GiB"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_and_left_as_it_was(make, keep_gib, message):
    with pytest.raises(ValueError, match=message):
        offload_experts(model := make(), keep_gib)
    assert not offloaded_parameters(model)


def test_experts_that_are_unfrozen_afterwards_are_refused():
    model = offload_experts(build("mixtral").requires_grad_(False)).requires_grad_()
    with pytest.raises(ValueError, match="Offloaded experts cannot be trained"):
        model(**batch(model))


def test_too_little_host_memory_is_refused_with_the_figures(monkeypatch):
    model = build("mixtral").requires_grad_(False)
    with torch.device("meta"):
        for site in find_moe(model):
            site.experts.down_proj = torch.nn.Parameter(torch.empty(4, 2**13, 2**13), False)
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: GIB // 2)
    with pytest.raises(MemoryError, match=r"need 2\.0 GiB more of host memory, but 0\.5 GiB are available\. Keep more"):
        offload_experts(model)


def test_a_containers_limit_counts_but_its_cached_files_do_not(tmp_path, monkeypatch):
    for name, text in {
        "max": "1000\n",
        "current": "900\n",
        "stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    }.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.available_host_bytes() == 400


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_is_refused_with_the_figures(monkeypatch):
    gpu = driver.gpu(torch.cuda.current_device())
    monkeypatch.setattr(gpu.api, "cuMemHostAlloc", lambda *_: (gpu.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    with pytest.raises(MemoryError, match=r"cannot pin 0\.25 GiB more .*ulimit -l"):
        pinned_empty([2**26], torch.float32)
