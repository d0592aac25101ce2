"""Under expert parallelism a rank reads only its own experts, and gets the model that `shard_experts` would make."""

from unittest import mock

import pytest
import torch
from peft import get_peft_model
from torch import distributed

from hf_moe import ExpertQuantizationConfig, Schedule, load_moe, prepare_moe, shard_experts
from hf_moe.prepare import placement
from tests.helpers import random_ids
from tests.prepare.checkpoints import KINDS, write_checkpoint
from tests.prepare.experts.models import adapt, build, lora_config
from tests.prepare.quantization.publishing import damage
from tests.ranks import run_ranks
from tests.sharded import local


def results(model):
    """This rank's part of every weight and gradient, in the model's order, and its loss."""
    ids = random_ids(seed=distributed.get_rank()).to(model.device) % 64
    (loss := model.train()(ids, labels=ids).loss).backward()
    weights = {key: local(weight) for key, weight in model.named_parameters()}
    gradients = {key: local(weight.grad) for key, weight in model.named_parameters() if weight.requires_grad}
    return {"weights": weights, "gradients": gradients, "loss": local(loss)}


def both_ways(folder, options, lora):
    """Return the results of loading this rank's experts, and those of loading all and sharding them last."""
    entire = load_moe(folder, **options)
    config = lora_config(entire, init_lora_weights=False) if lora else None
    torch.manual_seed(0)
    with mock.patch.object(placement, "LEAST_PART_BYTES", 0):  # one expert at a time
        own = load_moe(folder, expert_parallel_size=2, peft_config=config, **options)
    torch.manual_seed(0)
    entire = load_moe(folder, **options)
    return results(own), results(shard_experts(prepare_moe(get_peft_model(entire, config)) if lora else entire, 2))


def loads_beside_a_diverged_expert(folder):
    """Quantizing refuses NaN, and so shows which rank has read the expert that holds one."""
    try:
        with mock.patch("hf_moe.prepare.sharding.distribute"):  # which would wait for the other rank
            load_moe(folder, expert_parallel_size=2, quantization_config=ExpertQuantizationConfig("nf4"))
    except ValueError as error:
        return str(error)
    return None


QUICK = ("full", "published in FP8", "adapter")
OTHERS = tuple(kind for kind in KINDS if kind not in QUICK)


def all_jobs(folder, options, cases):
    return {case: both_ways(folder / case, options[case], lora=case in KINDS) for case in cases}


def compare(cases, folder):
    options = {kind: write_checkpoint(kind, folder / kind) for kind in KINDS if kind in cases}
    if "full" in cases:
        options["full"] = write_checkpoint("stacked, with biases", folder / "full")
    if "adapter" in cases:
        base = load_moe(folder / "base", **write_checkpoint("quantized on load", folder / "base"))
        adapt(base).save_pretrained(folder / "adapter")
        options["adapter"] = {"is_trainable": True}
    return run_ranks(2, all_jobs, folder, options, cases)


@pytest.mark.parametrize("cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["some", "others"])
def test_a_rank_gets_the_weights_and_gradients_of_a_model_that_was_sharded_last(cases, tmp_path):
    for rank in compare(cases, tmp_path):
        for case, (own, expected) in rank.items():
            torch.testing.assert_close({case: own}, {case: expected}, rtol=0, atol=0)
            assert list(own["gradients"]) == list(expected["gradients"])  # the order numbers the optimizer's state
            assert any(gradient.any() for key, gradient in own["gradients"].items() if "experts" in key)


@pytest.mark.gpu
def test_a_rank_quantizes_its_experts_on_its_gpu(tmp_path):
    options = write_checkpoint("quantized on load", tmp_path)
    for own, expected in run_ranks(2, both_ways, tmp_path, options, True, device="cuda"):
        torch.testing.assert_close(own["weights"], expected["weights"], rtol=0, atol=0)
        torch.testing.assert_close(own, expected, rtol=1e-3, atol=1e-4)


def test_a_rank_does_not_read_the_others_experts(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    damage(tmp_path, "layers.1.mlp.experts.3.up_proj", lambda weight: weight * torch.nan)
    first, second = run_ranks(2, loads_beside_a_diverged_expert, tmp_path)
    assert first is None and "layers.1.mlp.experts.gate_up_proj holds NaN" in second


def test_what_cannot_go_with_expert_parallelism_is_refused(tmp_path):
    with pytest.raises(ValueError, match="device_map='auto' and expert_parallel_size both place weights"):
        load_moe(tmp_path, expert_parallel_size=2, device_map="auto")
    with pytest.raises(ValueError, match="Give expert_parallel_size too"):
        load_moe(tmp_path, schedule=Schedule())
    build("mixtral").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="offloaded, and so cannot be sharded"):
        shard_experts(load_moe(tmp_path, offload_experts=True), 1)
