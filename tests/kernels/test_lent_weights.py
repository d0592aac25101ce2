"""A layer's `WeightOwner` may lend its weights for one call, and hand them over again for the backward pass."""

from contextlib import contextmanager

import pytest
import torch

from hf_moe import FeedForwardExperts, quantize_experts
from hf_moe.kernels import Adapter
from tests.kernels.dry_run import dry_run

formats = pytest.mark.parametrize("format", [None, "nf4"])


class Lender:
    """Lends copies of the weights, in memory that it wipes after each call."""

    def __init__(self):
        self.refills = 0

    @contextmanager
    def lend(self, experts, device, is_sparse=False):
        self.lent = dict(experts.named_parameters())
        self.values = {name: weight.detach().clone() for name, weight in self.lent.items()}
        yield self.refill
        for weight in self.lent.values():
            weight.data.zero_()

    def refill(self):
        self.refills += 1
        for name, weight in self.lent.items():
            weight.data.copy_(self.values[name])


def make(device, format, dtype=torch.bfloat16):
    """Return frozen experts, a function that runs them with an adapter, and its leaves."""
    experts = FeedForwardExperts(4, 64, 128, device=device, dtype=dtype).requires_grad_(False)
    if format:
        quantize_experts(experts, format)
    shapes = [(300, 64), (300, 2), (4, 8, 128), (4, 64, 8)]
    x, weights, a, b = leaves = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    index = torch.randint(4, (300, 2), device=device)
    return experts, lambda: experts(x, index, weights, {"down_proj": Adapter(a, b)}), leaves


@formats
def test_lent_weights_may_be_overwritten_before_backward(anywhere, format):
    experts, forward, leaves = make(anywhere, format)
    expected = forward()
    expected = expected, *torch.autograd.grad(expected, leaves, expected.detach())
    experts.weight_owner = Lender()
    y = forward()
    assert all(map(torch.equal, (y, *torch.autograd.grad(y, leaves, y.detach())), expected))


@formats
def test_the_fused_pass_saves_no_lent_weight(format):
    experts, forward, _ = make("cpu", format)
    experts.weight_owner = owner = Lender()
    with dry_run("sm90"):
        y = forward()
        saved = {tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor is not None}
        y.sum().backward()
    assert not {weight.data_ptr() for weight in owner.lent.values()} & saved
    assert owner.refills == 2


def test_a_weight_that_trains_cannot_be_lent():
    experts, forward, _ = make("cpu", None)
    experts.requires_grad_().weight_owner = Lender()
    with pytest.raises(ValueError, match="only lent for the call, so it cannot be trained"):
        forward()
