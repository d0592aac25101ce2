"""`train` does to a prepared model what it does to any, and skips its blocks only if it would do nothing to them."""

import pytest
from torch import nn

from hf_moe import prepare_moe
from tests.prepare.experts.models import adapt
from tests.stock_models import tiny_stock


@pytest.fixture
def model():
    return prepare_moe(adapt(tiny_stock("qwen3_moe"))).train()


def last_block(model):
    return model.get_base_model().model.layers[-1]


def modes(model):
    return {module.training for module in model.modules()}


def test_every_module_follows_a_change_of_mode(model):
    assert [modes(model.train(mode)) for mode in (False, False, True, True)] == [{False}, {False}, {True}, {True}]


def test_a_module_that_was_switched_alone_is_switched_back(model):
    for module in last_block(model).modules():
        module.training = False
        assert modes(model.train()) == {True}


def test_blocks_that_are_training_already_are_passed_over(model, monkeypatch):
    reached, train = [], nn.Module.train
    monkeypatch.setattr(nn.Module, "train", lambda module, mode=True: reached.append(module) or train(module, mode))
    last_block(model).add_module("absent", None)
    model.train()
    assert model.get_input_embeddings() in reached and last_block(model) not in reached


@pytest.mark.parametrize("owner", ["class", "instance"])
def test_a_module_with_a_train_of_its_own_is_always_called(model, owner):
    calls, module = [], type("Own", (nn.Module,), {})()
    if owner == "class":
        type(module).train = lambda _, mode: calls.append(mode)
    else:
        module.train = calls.append
    last_block(model).self_attn.add_module("own", module)
    model.train().train()
    assert calls == [True, True]


def test_a_mode_that_is_no_boolean_is_refused(model):
    with pytest.raises(ValueError, match="expected to be boolean"):
        model.train(1)
