import pytest
import torch

from hf_moe.kernels import mix_activations, twins
from tests.kernels.cases import TOLERANCE, assert_near


def test_values_worked_by_hand(device):
    shared = torch.tensor([[1.0, 2.0]], device=device).repeat_interleave(8, 1)  # the gate, and what it scales
    delta = torch.tensor([[[1.0, 1.0], [-3.0, 5.0], [0.0, 2.0]]], device=device).repeat_interleave(8, 2)
    weighted, mixed = mix_activations(shared, delta, torch.tensor([[0.5, 1.0, 2.0]], device=device), "relu", 8)
    assert weighted.tolist() == [[[3.0] * 8, [0.0] * 8, [8.0] * 8]]
    assert mixed.tolist() == [[11.0] * 8]


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "k", "width"), [(0, 2, 8), (1, 1, 8), (33, 3, 2056)])
@pytest.mark.parametrize(("activation", "parts"), [("silu", 2), ("gelu_tanh", 1)])
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_results_and_gradients_equal_the_twins(dtype, activation, parts, tokens, k, width):
    shapes = [(tokens, parts * width), (tokens, k, parts * width), (tokens, k), (tokens, k, width), (tokens, width)]
    tensors = [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]

    def run(function, tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
        results = function(*leaves, activation, width)
        return dict(enumerate([*results, *torch.autograd.grad(results, leaves, tensors[3:])]))

    expected = run(twins.mix_activations, [tensor.float() for tensor in tensors])
    assert_near(run(mix_activations, tensors), expected, TOLERANCE[dtype])
