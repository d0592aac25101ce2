"""A batch that runs without its padding gives the loss and the gradients that Transformers gives with it."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from transformers import Trainer
from transformers.integrations.neftune import activate_neftune

from hf_moe import find_moe, moe_losses, prepare_moe
from hf_moe.prepare.unpadding import unpadding_obstacle
from tests.helpers import FAMILIES, PAD, perturb, random_ids, relative_error, slow_but, tiny_moe, tiny_trainer
from tests.prepare.experts.models import adapt
from tests.stock_models import served_types, tiny_config, tiny_stock

LENGTH = 14
SPANS = {"right": [(0, 14), (0, 5), (0, 9)], "left": [(0, 14), (9, 14), (4, 14)], "both": [(0, 6), (6, 12), (3, 14)]}
HYBRIDS = {
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
}
ALWAYS_SERVED = ["qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe_text", "nemotron_h", "lfm2_moe", "gemma4_text"]


def batch_with(padding, device="cpu"):
    """No padded position predicts a label: an example's first token has none."""
    columns, (starts, ends) = torch.arange(LENGTH), torch.tensor(SPANS[padding]).T[..., None]
    mask = (columns >= starts) & (columns < ends)
    ids = random_ids(3, LENGTH).where(mask, PAD)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask & (columns > starts), -100)}
    return {name: value.to(device) for name, value in batch.items()}


def stock_model(name):
    """A model with grouped heads where it can have them, and a window shorter than the examples if it can slide."""
    fields, config = dict(HYBRIDS.get(name, {})), tiny_config(name)
    fields |= {"sliding_window": 3} if hasattr(config, "sliding_window") else {}
    fields |= {"use_sliding_window": True, "max_window_layers": 1} if hasattr(config, "use_sliding_window") else {}
    return tiny_stock(name, use_cache=False, **fields).train()


def loss_and_gradients(model, batch, **options):
    model.zero_grad()
    (loss := model(**batch, **options).loss).backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return loss, torch.cat(gradients)


def assert_same(actual, expected):
    assert max(map(relative_error, actual, expected)) < 1e-4


@contextmanager
def embedded_shapes(model):
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        yield shapes


def test_a_padded_batch_has_the_same_gradients_under_torch_func():
    model, batch = prepare_moe(stock_model("qwen3_moe")), batch_with("right")
    loss_of = torch.func.grad_and_value(lambda weights: torch.func.functional_call(model, weights, (), batch).loss)
    gradients, loss = loss_of(dict(model.named_parameters()))
    assert_same((loss, torch.cat([*map(torch.flatten, gradients.values())])), loss_and_gradients(model, batch))


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [["input_ids", "labels"], ["input_ids", "labels", "attention_mask"]])
def test_a_row_is_laid_out_on_the_host_whatever_the_default_device(inputs):
    model = prepare_moe(stock_model("gpt_oss")).cuda()
    batch = {name: value for name, value in batch_with("right", "cuda").items() if name in inputs}
    expected = loss_and_gradients(model, batch)
    with torch.device("cuda"):
        assert_same(loss_and_gradients(model, batch), expected)


@pytest.mark.parametrize("name", slow_but(served_types(), *ALWAYS_SERVED))
def test_a_stock_model_learns_the_same(name):
    stock = stock_model(name)
    model = prepare_moe(copy.deepcopy(stock))
    obstacle = unpadding_obstacle(model)
    assert obstacle is None or name not in ALWAYS_SERVED
    for padding in SPANS if obstacle is None else ["right"]:
        batch, results = batch_with(padding), []
        with embedded_shapes(model) as shapes:
            for each in (model, stock):
                torch.manual_seed(0)
                results.append(loss_and_gradients(each, batch))
        assert_same(*results)
        assert shapes[0] == ((3, LENGTH) if obstacle else (1, batch["attention_mask"].sum()))


def test_a_hybrid_whose_biases_carry_left_padding_into_its_examples_keeps_the_padding():
    stock = perturb(
        tiny_stock("granitemoehybrid", use_cache=False, mamba_proj_bias=True, **HYBRIDS["granitemoehybrid"])
    )
    model, batch = prepare_moe(copy.deepcopy(stock.train())), batch_with("left")
    assert "the biases of its mixers" in unpadding_obstacle(model)
    assert_same(loss_and_gradients(model, batch), loss_and_gradients(stock, batch))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALWAYS_SERVED)
def test_a_stock_model_learns_the_same_on_the_kernels(name):
    stock, batch = stock_model(name).cuda(), batch_with("both", "cuda")
    assert_same(loss_and_gradients(prepare_moe(copy.deepcopy(stock)), batch), loss_and_gradients(stock, batch))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_learns_the_same_with_its_balance_loss(family):
    model, batch = perturb(tiny_moe(family, load_balancing_coef=1.0)).train(), batch_with("both")
    with embedded_shapes(model) as shapes:
        assert_same(loss_and_gradients(model, batch), loss_and_gradients(model, batch, use_cache=True))
    assert shapes == [(1, 23), (3, LENGTH)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_learn_the_same_with_a_balance_loss_under_checkpointing(reentrant):
    model = prepare_moe(adapt(stock_model("gpt_oss"), target_modules=["q_proj"]), load_balancing_coef=1.0).train()
    batch = batch_with("left")
    expected = loss_and_gradients(model, batch, use_cache=True), moe_losses(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with embedded_shapes(model) as shapes:
        assert_same(loss_and_gradients(model, batch), expected[0])
    assert_same(moe_losses(model), expected[1])
    assert shapes == [(1, 29)]


def test_the_outputs_come_back_in_the_shape_of_the_batch():
    stock, batch = stock_model("mixtral").eval(), batch_with("both")
    wanted = {"output_hidden_states": True, "output_router_logits": True}
    actual, expected = (model(**batch, **wanted) for model in (prepare_moe(copy.deepcopy(stock)), stock))
    real = batch["attention_mask"].bool()
    assert_same([actual.loss, actual.aux_loss], [expected.loss, expected.aux_loss])
    assert_same(*([out.logits[real], *(states[real] for states in out.hidden_states)] for out in (actual, expected)))
    assert_same(*([logits[real.flatten()] for logits in out.router_logits] for out in (actual, expected)))
    assert not actual.hidden_states[-1][~real].any()


@pytest.mark.parametrize("build", [tiny_moe, lambda: prepare_moe(stock_model("mixtral"))], ids=["converted", "stock"])
def test_the_routing_is_reported_for_each_position_of_the_batch(build):
    model, batch, choices = build().train(), batch_with("both"), []
    for use_cache in (False, True):
        model(**batch, use_cache=use_cache)
        choices.append(find_moe(model)[-1].routing.index)
    assert torch.equal(*choices) and len(choices[0]) == 3 * LENGTH


CALLS_THAT_KEEP_THEIR_PADDING = {
    "a pad predicts a first token": lambda b: b | {"labels": b["input_ids"].where(b["attention_mask"] > 0, -100)},
    "the padding is labelled": lambda batch: batch | {"labels": batch["input_ids"]},
    "there are no labels": lambda batch: batch | {"labels": None},
    "an example has a gap": lambda b: b | {"attention_mask": b["attention_mask"] * (torch.arange(LENGTH) != 4)},
    "a cache is wanted": lambda batch: batch | {"use_cache": True},
}


@pytest.mark.parametrize("case", CALLS_THAT_KEEP_THEIR_PADDING)
def test_padding_stays_where_it_may_be_read(case):
    stock, batch = stock_model("mixtral"), CALLS_THAT_KEEP_THEIR_PADDING[case](batch_with("both"))
    assert_same([prepare_moe(copy.deepcopy(stock))(**batch).logits], [stock(**batch).logits])


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe_text"])
def test_packed_examples_do_not_see_each_other(name):
    model, ids = prepare_moe(stock_model(name)), random_ids(2, 12)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3]])
    packed = model(input_ids=ids, position_ids=positions).logits
    parts = [(0, slice(0, 5)), (0, slice(5, 12)), (1, slice(0, 8)), (1, slice(8, 12))]
    assert_same([packed[part] for part in parts], [model(input_ids=ids[part][None]).logits[0] for part in parts])


def loss_on_every_position(model, inputs, *_, **__):
    output = model(**inputs)
    return output.loss + output.logits.logsumexp(-1).square().mean()


def test_a_trainer_with_a_loss_of_its_own_keeps_the_padding(tmp_path):
    stock, batch = stock_model("mixtral"), batch_with("right")
    model, rows = prepare_moe(copy.deepcopy(stock)), [{key: batch[key][row] for key in batch} for row in range(3)]
    own = type("OwnTrainer", (Trainer,), {"compute_loss": staticmethod(loss_on_every_position)})
    for each in (model, stock):
        tiny_trainer(each, rows, tmp_path, trainer=own).train()
    assert_same(model.parameters(), stock.parameters())
    with embedded_shapes(model) as shapes:
        tiny_trainer(model, rows, tmp_path).train()
    assert shapes == [(1, 28)]


def test_a_loop_whose_loss_reads_the_padding_is_stopped_and_told_the_way_out():
    stock, batch = stock_model("mixtral"), batch_with("right")
    model = prepare_moe(copy.deepcopy(stock))
    with pytest.raises(ValueError, match="reads results at padded positions.*drop_padding=False"):
        loss_on_every_position(model, batch).backward()
    prepare_moe(model, drop_padding=False)
    assert_same(*([loss_on_every_position(each, batch)] for each in (model, stock)))


def test_neftune_keeps_the_strength_that_the_padded_length_gives_it():
    model, batch, noise = prepare_moe(stock_model("mixtral")), batch_with("right"), []
    activate_neftune(model, 5.0)
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, args, output: noise.append(output - module.weight[args[0]]))
    model(**batch)
    assert noise[0].shape[:2] == (1, 28) and embeddings.neftune_noise_alpha == 5.0
    assert noise[0].abs().max().item() == pytest.approx(5.0 / (LENGTH * 32) ** 0.5, rel=0.01)


def test_a_copy_drops_its_padding_too_and_a_chosen_attention_does_not():
    model, batch = prepare_moe(stock_model("mixtral")), batch_with("right")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with embedded_shapes(other) as shapes:
            assert_same(loss_and_gradients(other, batch), loss_and_gradients(model, batch))
            other.set_attn_implementation("eager")
            assert_same(loss_and_gradients(other, batch), loss_and_gradients(model, batch))
        assert shapes == [(1, 28), (3, LENGTH)]
    assert "'eager', and not the default 'sdpa'" in unpadding_obstacle(other)


@pytest.mark.parametrize(
    ("length", "mixed", "is_a_row"), [(LENGTH, True, True), (3, True, False), (LENGTH, False, False)]
)
def test_on_a_gpu_a_16_bit_batch_longer_than_its_window_takes_our_attention(device, length, mixed, is_a_row):
    plain = stock_model("gemma4_text").to(device)
    model, ids = prepare_moe(copy.deepcopy(plain)), random_ids(3, length).to(device)
    with embedded_shapes(model) as shapes, torch.autocast(device, torch.bfloat16, enabled=mixed):
        loss, expected = (one(input_ids=ids, labels=ids).loss for one in (model, plain))
    assert shapes[0] == ((1, 3 * length) if is_a_row and device == "cuda" else (3, length))
    assert relative_error(loss, expected) < 0.02
