import pytest
import torch

from hf_moe.kernels import RouterTotals, drop_overflow, reference, router_logits, softmax_top_k, sort_by_expert
from hf_moe.kernels.ops.routing import find_highest

SIZES = [(0, 2, 4), (1, 1, 1), (77, 3, 5), (5000, 2, 8), (50001, 8, 128), (9000, 4, 1024), (300, 2, 4096)]


def test_a_plan_worked_by_hand(device):
    plan = sort_by_expert(torch.tensor([[2, 0], [-1, 2], [0, 4]], device=device), 4)
    assert plan.offsets.tolist() == [0, 2, 2, 4, 4]
    assert plan.order.tolist() == [1, 4, 0, 3, 2, 5]
    assert plan.rows.tolist() == [[2, 0], [-1, 3], [1, -1]]


def test_drops_worked_by_hand(device):
    index = torch.tensor([[0, 1], [2, 2], [1, 0], [0, 1]], device=device)
    assert drop_overflow(index, 2, 1).tolist() == [[0, 1], [2, 2], [2, 2], [2, 2]]
    capacity = torch.tensor(2, device=device)
    assert drop_overflow(index, 2, capacity, first_choices_first=True).tolist() == [[0, 1], [2, 2], [1, 2], [0, 2]]


def test_top_k_worked_by_hand(device):
    logits = torch.tensor([[1.0, 2.0, 1.0], [9.0, 9.0, torch.nan], [5.0, 1.0, 2.0]], device=device).log()
    index, weights, totals = softmax_top_k(logits, 2, True, torch.tensor([True, False, True], device=device))
    totals = RouterTotals(totals.cpu())
    assert index.tolist() == [[1, 0], [3, 3], [0, 2]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[2 / 3, 1 / 3], [0, 0], [5 / 7, 2 / 7]]))
    torch.testing.assert_close(totals.probabilities, torch.tensor([7 / 8, 5 / 8, 4 / 8]))
    torch.testing.assert_close(totals.z, torch.tensor([4.0, 8.0]).log().square().sum())
    assert (totals.counts.tolist(), totals.tokens.item()) == ([2, 1, 1], 2)


def test_forced_choices_worked_by_hand(device):
    logits = torch.tensor([[1.0, 2.0, 5.0]], device=device).log().repeat(4, 1)
    forced = torch.tensor([[0, 1], [-1, -1], [0, 3], [1, 0]], device=device)
    index, weights, totals = softmax_top_k(logits, 2, True, torch.arange(4, device=device) < 3, forced)
    assert index.tolist() == [[0, 1], [2, 1], [2, 1], [3, 3]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[1 / 3, 2 / 3], [5 / 7, 2 / 7], [5 / 7, 2 / 7], [0, 0]]))
    assert RouterTotals(totals).counts.tolist() == [1, 3, 2]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "k"), [((0, 8), 2), ((5, 1), 1), ((77, 3, 20), 2), ((3001, 128), 8), ((9, 1024), 16)]
)
def test_the_highest_scores_are_those_of_torchs_top_k_also_at_ties(shape, k):
    scores = torch.randint(-20, 20, shape, device="cuda").float()
    scores[scores < -10], scores[scores == 7] = -torch.inf, torch.nan
    index = find_highest(scores, k)
    assert index.equal(scores.cpu().argsort(descending=True, stable=True)[..., :k].cuda())
    assert index.sort().values.equal(scores.topk(k).indices.sort().values)


def test_nan_logits_still_choose_real_experts(device):
    index, weights, _ = softmax_top_k(torch.full((3, 5), torch.nan, device=device), 2, True)
    assert index.tolist() == [[0, 1]] * 3
    assert weights.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize(("tokens", "k", "experts"), SIZES)
def test_sort_and_drop_equal_their_references(tokens, k, experts, dtype):
    index = torch.randint(-1, experts + 1, (tokens, k), device="cuda", dtype=dtype)
    for ours, expected in zip(sort_by_expert(index, experts), reference.sort_by_expert(index, experts), strict=True):
        assert torch.equal(ours, expected)
    for by_choice in (False, True):
        arguments = (index, experts, tokens * k // (experts + 3), by_choice)
        assert torch.equal(drop_overflow(*arguments), reference.drop_overflow(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("forcing", [False, True])
@pytest.mark.parametrize(("tokens", "k", "experts"), [*SIZES, (100, 1, 8), (100, 40, 40)])
def test_top_k_and_its_gradient_equal_the_reference(tokens, k, experts, normalize, forcing):
    logits = (torch.randn(tokens, experts, device="cuda") * 8).round().div(4).requires_grad_()  # with many ties
    mask = torch.rand(tokens, device="cuda") < 0.8
    d_weights, d_totals = torch.randn(tokens, k, device="cuda"), torch.randn(2 * experts + 3, device="cuda")
    forced = torch.rand(tokens, experts, device="cuda").argsort()[:, :k].clone() if forcing else None
    if forcing:
        forced[::3], forced[1::7, -1] = -1, experts

    def run(function, logits):
        index, weights, totals = function(logits, k, normalize, mask, forced)
        (by_weights,) = torch.autograd.grad(weights, logits, d_weights, retain_graph=True)
        (by_totals,) = torch.autograd.grad(totals, logits, d_totals, retain_graph=True)
        (by_both,) = torch.autograd.grad((weights, totals), logits, (d_weights, d_totals))
        return index, weights, totals, by_weights, by_totals, by_both

    expected = run(reference.softmax_top_k, logits.double())
    torch.testing.assert_close(run(softmax_top_k, logits), expected, rtol=1e-4, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(("tokens", "width"), [(0, 64), (1, 576), (7, 2056), (7, 30), (100, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_logits_are_float32_even_under_autocast(device, dtype, tokens, width):
    x, weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in [(tokens, width), (5, width), (5,)])
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        logits = router_logits(x, weight, bias)
    torch.testing.assert_close(logits, (x.double() @ weight.double().T + bias).float(), rtol=0, atol=1e-4)


def test_integer_logits_are_refused():
    with pytest.raises(TypeError, match="logits is torch.int32"):
        softmax_top_k(torch.zeros(2, 4).int(), 2, True)
