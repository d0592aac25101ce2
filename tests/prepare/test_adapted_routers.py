"""A converted model's router works as ever inside the wrappers that PEFT puts round it."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_moe import record_routing, replay_routing
from tests.helpers import perturb, random_ids, tiny_moe

WAYS = {"copied": {"modules_to_save": ["router"]}, "lora": {"target_parameters": ["router.weight"]}}
pytestmark = pytest.mark.parametrize("way", WAYS)


def adapted(model, way):
    return get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj"], **WAYS[way]))


def padded_batch():
    ids = random_ids()
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}


@pytest.mark.parametrize("settings", [{}, {"capacity_factor": 1.0}])
def test_the_router_trains_under_checkpointing_and_the_base_keeps_its_own(way, settings):
    plain, batch = perturb(tiny_moe(**settings)).train(), padded_batch()
    model = adapted(plain, way).train()
    model.gradient_checkpointing_enable()
    loss = model(**batch).loss
    torch.testing.assert_close(loss, plain(**batch).loss)
    loss.backward()
    of_routers = [weight for name, weight in model.named_parameters() if weight.requires_grad and "router" in name]
    assert any(weight.grad.any() for weight in of_routers)

    trained = perturb(model, std=0.3).eval()(**batch).logits
    with model.disable_adapter():
        torch.testing.assert_close(model(**batch).logits, plain.eval()(**batch).logits)
    torch.testing.assert_close(model.merge_and_unload()(**batch).logits, trained, atol=1e-4, rtol=1e-4)


def test_its_routing_is_replayed(way):
    plain, ids = perturb(tiny_moe()), random_ids()
    model = adapted(plain, way).eval()
    with record_routing(plain) as routing:
        own = plain(ids).logits
    others = (routing.experts + 1) % 4
    with replay_routing(plain, others), replay_routing(model, others):
        torch.testing.assert_close(replayed := model(ids).logits, plain(ids).logits)
    assert not torch.allclose(replayed, own)
