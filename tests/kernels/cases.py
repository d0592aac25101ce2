"""Random experts with their routing, and the slow, obvious way to run them."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from hf_moe.kernels import expert_ffn
from tests.helpers import relative_error

TOLERANCE = {torch.bfloat16: 0.007, torch.float16: 0.001, torch.float32: 1e-5}
FUNCTIONS = {
    "silu": functional.silu,
    "gelu_tanh": lambda h: functional.gelu(h, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
}


@dataclass
class Case:
    index: torch.Tensor
    leaves: dict
    dy: torch.Tensor
    activation: str

    def forward(self):
        return expert_ffn(index=self.index, activation=self.activation, **self.leaves)

    def run(self, forward=None):
        """The output, and the gradient of every leaf that wants one."""
        y = (forward or self.forward)()
        leaves = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), self.dy.to(y.dtype), materialize_grads=True)
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    def loop(self):
        """One expert at a time, in float32."""
        t = {name: leaf.float() for name, leaf in self.leaves.items()}
        y = t["x"] * 0
        for e, (up, down) in enumerate(zip(t["up"].unbind(), t["down"].unbind(), strict=True)):
            token, slot = torch.where(self.index == e)
            h = t["x"][token] @ up.T + (t["up_bias"][e] if "up_bias" in t else 0)
            inner = down.shape[1]
            a = FUNCTIONS[self.activation](h[:, :inner]) * (h[:, inner:] if len(up) > inner else 1)
            out = a @ down.T + (t["down_bias"][e] if "down_bias" in t else 0)
            y = y.index_add(0, token, out * t["weights"][token, slot, None])
        return y

    def expected(self):
        wide = {name: leaf.detach().float().requires_grad_(leaf.requires_grad) for name, leaf in self.leaves.items()}
        case = Case(self.index, wide, self.dy, self.activation)
        return case.run(case.loop)


def make(device, dtype, tokens=300, hidden=128, inner=192, experts=4, k=2, gated=True, bias=False, activation=None):
    def draw(*shape, scale=1.0):  # values that bfloat16 holds exactly, so that a cast under autocast loses nothing
        return (torch.randn(shape, device=device) * scale).bfloat16().to(dtype).requires_grad_()

    wide = inner * (2 if gated else 1)
    top, index = torch.randn(tokens, experts, device=device).topk(k)
    leaves = {
        "x": draw(tokens, hidden),
        "weights": top.sigmoid().requires_grad_(),
        "up": draw(experts, wide, hidden, scale=hidden**-0.5),
        "down": draw(experts, hidden, inner, scale=inner**-0.5),
    }
    if bias:
        leaves |= {"up_bias": draw(experts, wide, scale=0.3), "down_bias": draw(experts, hidden, scale=0.3)}
    return Case(index, leaves, draw(tokens, hidden).detach(), activation or ("silu" if gated else "gelu_tanh"))


def assert_near(actual, expected, tolerance):
    assert {name: value.shape for name, value in actual.items()} == {name: expected[name].shape for name in actual}
    errors = {
        name: relative_error(value, expected[name]) if expected[name].any() else value.abs().sum().item()
        for name, value in actual.items()
    }
    assert all(error <= tolerance for error in errors.values()), errors


def assert_identical(first, second):
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
