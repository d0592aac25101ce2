"""A rewritten graph computes what the traced one does, and code that only looks like a pattern is left alone."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import linear

from hf_moe.prepare.compiling.rewrites import rewrite, top_k
from tests.kernels.cases import assert_near
from tests.kernels.dry_run import dry_run

FUSED = torch.ops.hf_moe.lora_linear.default


def compiled(function, targets):
    """Return `function` with its graph rewritten. Its first call adds that graph's operators to `targets`."""

    def backend(graph, examples):
        rewrite(graph)
        targets.extend(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def compare(function, trained, tolerance=1e-5):
    """Compare the results and the gradients with the uncompiled ones. Returns the rewritten graph's operators."""

    def results(run):
        output = run()
        gradients = torch.autograd.grad(output.float().sin().sum(), trained)
        return {"output": output.detach()} | dict(enumerate(gradients))

    targets = []
    assert_near(results(compiled(function, targets)), results(function), tolerance)
    return targets


def overwrites_its_input(x, weight, bias, a, b):
    base = linear(x := x + 0, weight)
    x.mul_(3)
    return base + linear(linear(x, a), b) * 2


def reads_the_base_again(x, weight, bias, a, b):
    return (base := linear(x, weight)) + linear(linear(x, a), b) * 2 - base.tanh()


def adapts_a_constant(x, weight, bias, a, b):
    constant = x.detach()
    return linear(constant, weight) + linear(linear(constant.to(torch.float32), a), b) * 2 + x.sum()


LAYERS = {
    "lora": (lambda x, weight, bias, a, b: linear(x, weight) + linear(linear(x, a), b) * 0.3, 1),
    "a frozen bias": (lambda x, weight, bias, a, b: linear(x, weight, bias) + linear(linear(x, a), b) * 2, 1),
    "overwrites its input": (overwrites_its_input, 0),
    "another input": (lambda x, weight, bias, a, b: linear(x, weight) + linear(linear(x * 3, a), b) * 2, 0),
    "a constant input": (adapts_a_constant, 1),
    "reads the base again": (reads_the_base_again, 0),
    "a bias of LoRA's": (lambda x, weight, bias, a, b: linear(x, weight) + linear(linear(x, a), b, bias) * 2, 0),
    "a trained base": (lambda x, weight, bias, a, b: linear(x, weight + b @ a) + linear(linear(x, a), b) * 2, 0),
    "a scale for each column": (lambda x, weight, bias, a, b: linear(x, weight) + linear(linear(x, a), b) * bias, 0),
    "broadcasts": (lambda x, weight, bias, a, b: linear(x, weight) + linear(linear(x, a), b[:1]) * 2, 0),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_layer_with_plain_lora_becomes_one_operator(device, name, autocast):
    x, weight, bias, a, b = (torch.randn(s, device=device) / 4 for s in [(5, 3, 16), (24, 16), 24, (4, 16), (24, 4)])
    (layer, fused), trained = LAYERS[name], [tensor.requires_grad_() for tensor in (x, a, b)]

    def call():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return layer(x.transpose(0, 1), weight, bias, a, b)

    assert compare(call, trained, 0.02 if autocast else 1e-5).count(FUSED) == fused


@pytest.mark.parametrize("rank", [4, 8])
def test_the_factors_gradients_need_no_copy_into_their_layouts(device, rank):
    x, weight, a, b = (torch.randn(shape, device=device) for shape in [(5, 16), (24, 16), (rank, 16), (24, rank)])
    layer, _ = LAYERS["lora"]
    output = compiled(layer, [])(x, weight, None, a.requires_grad_(), b.requires_grad_())
    assert [gradient.stride() for gradient in torch.autograd.grad(output.sum(), [a, b])] == [a.stride(), b.stride()]


RANKINGS = {
    "function": (lambda scores: torch.topk(scores, 3, dim=-1), True),
    "keywords": (lambda scores: torch.topk(input=scores.T, k=2, dim=1), True),
    "groups": (lambda scores: scores.view(-1, 4, 8).topk(2), True),
    "columns": (lambda scores: scores.topk(2, 0), False),
    "smallest": (lambda scores: scores.topk(2, -1, False), False),
    "many": (lambda scores: scores.topk(20), False),
    "float64": (lambda scores: scores.double().topk(2), False),
}


@pytest.mark.parametrize("name", RANKINGS)
def test_a_few_of_the_largest_are_found_by_our_kernel(device, name, monkeypatch):
    (rank, is_ours), scores = RANKINGS[name], torch.randn(50, 32, device=device, requires_grad=True)

    def call():
        best = rank(scores)
        return best.values * best[1]

    if device == "cpu":
        monkeypatch.setattr(top_k, "find_highest", lambda scores, k: scores.argsort(descending=True)[..., :k])
    with dry_run("sm90") if device == "cpu" else nullcontext():
        assert (top_k.find_highest in compare(call, [scores])) == is_ours
