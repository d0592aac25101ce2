"""Calibration and the criteria, against what the layer itself computes."""

from contextlib import ExitStack

import pytest
import torch

from hf_moe import find_moe, prepare_moe
from hf_moe.data.packing import collate, keep_apart
from hf_moe.surgery.pruning.calibration import Recording, calibrate
from hf_moe.surgery.pruning.criteria import Reconstruction, output_error, rank_experts
from hf_moe.surgery.pruning.shrinking import Shrinkage
from tests.helpers import perturb, random_ids, relative_error, slow_but, tiny_moe
from tests.surgery.pruning.models import BATCHES, EXPERTS, logits, stock

# A token's candidates are its four experts and the next eight, which here are all.
MODELS = {
    "softmax": lambda: stock("mixtral", num_experts_per_tok=4),
    "sigmoid with a bias": lambda: stock("minimax_m2", num_experts_per_tok=4),
    "not renormalised": lambda: stock("dots1", num_experts_per_tok=4, norm_topk_prob=False),
    "converted": lambda: perturb(tiny_moe(num_experts=EXPERTS, top_k=4, router="sigmoid"), std=0.2),
}


@torch.no_grad()
def first_layer(model):
    """Return the first MoE layer, and its input on the calibration data."""
    site, inputs = find_moe(model)[0], []
    with site.module.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for batch in BATCHES:
            model(**batch)
    return site, torch.cat(inputs)


@pytest.mark.parametrize("kind", slow_but(MODELS, "sigmoid with a bias"))
@torch.no_grad()
def test_each_step_drops_the_expert_that_the_real_layer_misses_least(kind):
    model = MODELS[kind]()
    (site, x), records = first_layer(model), calibrate(model, BATCHES)
    record, order = records[site.name], rank_experts(records, 1, "layerwise").orders[site.name]
    original = site.module(x)

    def change(shrinkage, kept):
        with shrinkage.tried(model, {site.name: sorted(kept)}):
            return site.module(x) - original

    for count in (EXPERTS, 7):
        kept, smaller = order[:count], Shrinkage(model, count - 1)
        now = change(Shrinkage(model, count), kept).square().sum()
        growth = torch.stack([change(smaller, {*kept} - {expert}).square().sum() - now for expert in kept])
        costs = Reconstruction(record).costs(torch.isin(torch.arange(EXPERTS), torch.tensor(kept)))
        assert relative_error(costs[kept], growth) < 1e-3
        assert growth.argmin() == count - 1
    weights = record.sample.weights[:, :4]
    routed = torch.einsum("si,sij,sj->s", weights, record.sample.gram[:, :4, :4], weights).sqrt()
    changes = change(Shrinkage(model, count), kept).flatten(0, 1).norm(dim=1)
    assert output_error(record, kept) == pytest.approx((changes / routed).mean().item(), abs=1e-3)


@torch.no_grad()
def test_by_default_the_layers_take_turns_and_spare_the_tokens_that_the_others_have_damaged():
    model, ids = MODELS["sigmoid with a bias"](), torch.cat([batch["input_ids"] for batch in BATCHES])
    sites, inputs, hidden_squares = find_moe(model), {}, {}

    def note_block(block, args, output):
        hidden_squares[block] = args[0].square().sum(-1).minimum(output.square().sum(-1))

    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(site.module.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args})))
            hooks.enter_context(site.block.register_forward_hook(note_block))
        model(ids)

    def damage(site, shrinkage, kept):
        original = site.module(*inputs[site.module])
        with shrinkage.tried(model, {site.name: sorted(kept)}):
            return (site.module(*inputs[site.module]) - original).square().sum(-1) / hidden_squares[site.block]

    records, so_far = calibrate(model, BATCHES), {}
    orders = rank_experts(records, groups=1).orders
    for count in range(EXPERTS, 6, -1):
        smaller = Shrinkage(model, count - 1)
        for site in sites:
            kept, elsewhere = orders[site.name][:count], sum(so_far[other] for other in so_far if other is not site)
            damages = torch.stack([damage(site, smaller, {*kept} - {expert}) for expert in kept])
            assert (elsewhere + damages).square().sum((1, 2)).argmin() == count - 1
            so_far[site] = damages[-1]
    assert orders != rank_experts(records, 1, "layerwise").orders


@torch.no_grad()
def test_the_plain_scores_are_as_defined():
    model = stock("mixtral")
    (site, x), records = first_layer(model), calibrate(model, BATCHES)
    x = x.flatten(0, 1)
    *_, weights, index = site.router(x)
    norms = [
        site.experts(x, index, weights * (index == expert))[(index == expert).any(1)].norm(dim=1)
        for expert in range(EXPERTS)
    ]
    definitions = {"reap": torch.mean, "frequency": len, "contribution": sum, "energy": lambda each: each @ each}
    for criterion, score in definitions.items():
        scores = [float(score(norms[expert])) for expert in rank_experts(records, 1, criterion).orders[site.name]]
        assert scores == sorted(scores, reverse=True), criterion


@pytest.mark.parametrize("prepared", [False, True])
def test_padding_counts_for_nothing_and_the_model_stays_as_it_was(prepared):
    model = prepare_moe(stock()) if prepared else stock()
    before, ids = logits(model), BATCHES[0]["input_ids"]
    padded = {
        "input_ids": torch.cat([ids, random_ids(4, 9)], dim=1),
        "attention_mask": torch.arange(59).expand(4, -1) < 50,
    }
    plain, masked = calibrate(model, BATCHES[:1]), calibrate(model.train(), [padded | {"labels": padded["input_ids"]}])
    for layer, record in plain.items():
        assert torch.equal(masked[layer].tokens, record.tokens)
        assert torch.equal(masked[layer].sample.candidates, record.sample.candidates)
    assert model.training and torch.equal(logits(model.eval()), before)


def test_the_sample_is_bounded_and_drawn_from_all_batches():
    model = stock()
    batches = [{"input_ids": torch.full((2, 100), token)} for token in (1, 2, 3, 4)]
    every, sampled = (next(iter(calibrate(model, batches, size).values())) for size in (800, 200))
    assert torch.equal(sampled.tokens, every.tokens) and len(sampled.sample.gram) == 200
    # A batch's tokens are all alike, so a sampled token shows which batch it came from.
    marks = every.sample.weights[::200]
    origins = torch.cdist(sampled.sample.weights, marks).argmin(1)
    assert torch.allclose(sampled.sample.weights, marks[origins], atol=1e-4)
    assert all(30 <= count <= 70 for count in origins.bincount(minlength=4))


@pytest.mark.parametrize("criterion", ["reconstruction", "layerwise"])
@torch.no_grad()
def test_an_expert_with_a_huge_output_for_one_token_stays_though_the_sample_missed_it(criterion):
    model = stock()
    site = find_moe(model)[0]
    common, rare = ({"input_ids": torch.full(shape, token)} for shape, token in (((8, 250), 1), ((1, 1), 2)))
    used = calibrate(model, [common])[site.name].tokens > 0
    for_rare = calibrate(model, [common, rare])[site.name].tokens.where(~used, 0).nonzero()[:, 0]
    site.experts.down_proj[for_rare[0]] *= 1000
    records = calibrate(model, [common, rare], sample_tokens=20)
    assert for_rare[0] not in records[site.name].sample.candidates[:, :2]
    assert rank_experts(records, 1, criterion).best(3)[site.name] == sorted(
        [*used.nonzero()[:, 0].tolist(), for_rare[0]]
    )


@pytest.mark.parametrize("name", slow_but(["qwen3_moe", "lfm2_moe"], "qwen3_moe"))
@torch.no_grad()
def test_packed_rows_count_as_their_examples_do(name):
    model, examples = prepare_moe(stock(name)), [random_ids(1, length, length)[0].tolist() for length in (9, 14, 5)]
    assert keep_apart(model) is None
    first, second, third = examples
    rows = [(first + second, [*range(9), *range(14)]), (third, [*range(5)])]
    batch = collate([{"input_ids": ids, "labels": ids, "position_ids": places} for ids, places in rows], apart=True)
    del batch["labels"]
    with Recording(model) as packed:
        model.base_model(**batch, use_cache=False)
    with Recording(model) as apart:
        for ids in examples:
            model.base_model(input_ids=torch.tensor([ids]))
    assert packed.tokens == apart.tokens == 28
    for layer, record in apart.records().items():
        assert relative_error(packed.records()[layer].norms, record.norms) < 1e-4
