"""Random experts with their routing, and the slow, obvious way to run them."""

from dataclasses import dataclass, field, replace

import torch
from torch.nn import functional

from hf_moe.kernels import Adapter, Projection, feed_forward
from hf_moe.kernels.activations import Traced, trace
from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.formats import dequantize, quantize
from tests.helpers import relative_error

TOLERANCE = {torch.bfloat16: 0.007, torch.float16: 0.001, torch.float32: 1e-5}
FUNCTIONS = {
    "silu": functional.silu,
    "gelu_tanh": lambda h: functional.gelu(h, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
}
LORA_SCALES = {"up": 2.0, "down": 0.5}


def interleaved(h):
    """As gpt-oss gates. Its clamp is so wide that rounding seldom moves a number across it."""
    gate, up = h[..., ::2].clamp(max=7.0), h[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


@dataclass
class Case:
    index: torch.Tensor
    leaves: dict
    dy: torch.Tensor
    activation: object
    quantized: dict = field(default_factory=dict)

    def projection(self, name):
        get = self.leaves.get
        adapter = Adapter(get(f"{name}_a"), get(f"{name}_b"), LORA_SCALES[name]) if f"{name}_a" in self.leaves else None
        return Projection(self.quantized.get(name, get(name)), get(f"{name}_bias"), adapter)

    def forward(self):
        x, weights = self.leaves["x"], self.leaves["weights"]
        return feed_forward(x, self.index, weights, self.projection("up"), self.projection("down"), self.activation)

    def run(self, forward=None):
        """The output, and the gradient of every leaf that wants one."""
        y = (forward or self.forward)()
        leaves = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), self.dy.to(y.dtype), materialize_grads=True)
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    def loop(self):
        """One expert at a time, in float32."""
        t = {name: leaf.float() for name, leaf in self.leaves.items()}
        for name, scale in LORA_SCALES.items():
            if f"{name}_a" in t:
                t[name] = t[name] + scale * t[f"{name}_b"] @ t[f"{name}_a"]
        y = t["x"] * 0
        for e, (up, down) in enumerate(zip(t["up"].unbind(), t["down"].unbind(), strict=True)):
            token, slot = torch.where(self.index == e)
            h = t["x"][token] @ up.T + (t["up_bias"][e] if "up_bias" in t else 0)
            inner = down.shape[1]
            if isinstance(self.activation, Traced):
                a = self.activation.function(h)
            else:
                a = FUNCTIONS[self.activation](h[:, :inner]) * (h[:, inner:] if len(up) > inner else 1)
            out = a @ down.T + (t["down_bias"][e] if "down_bias" in t else 0)
            y = y.index_add(0, token, out * t["weights"][token, slot, None])
        return y

    def expected(self):
        wide = {name: leaf.detach().float().requires_grad_(leaf.requires_grad) for name, leaf in self.leaves.items()}
        case = replace(self, leaves=wide)
        return case.run(case.loop)

    def freeze(self, *names):
        for name in names:
            self.leaves[name].requires_grad_(False)
        return self

    def transpose(self):
        for name in ("up", "down"):
            self.leaves[name] = self.leaves[name].detach().mT.contiguous().mT.requires_grad_()
        return self

    def adapt(self, rank=16, names=("up", "down"), dtype=torch.float32):
        """Add LoRA, laid out as PEFT holds it."""
        for name in names:
            num_experts, height, width = self.leaves[name].shape
            a = _draw(self.dy.device, dtype, num_experts, rank, width, scale=width**-0.5)
            b = _draw(self.dy.device, dtype, height, rank, num_experts, scale=0.3 * rank**-0.5)
            self.leaves |= {f"{name}_a": a, f"{name}_b": b.detach().permute(2, 0, 1).requires_grad_()}
        return self

    def quantize(self, format):
        for name in ("up", "down"):
            self.quantized[name] = quantize(self.leaves[name], format)
            self.leaves[name] = dequantize(self.quantized[name], self.dy.dtype)
        return self


def _draw(device, dtype, *shape, scale=1.0):
    """Values that bfloat16 holds exactly, so that a cast under autocast loses nothing."""
    return (torch.randn(shape, device=device) * scale).bfloat16().to(dtype).requires_grad_()


def make(device, dtype, tokens=300, hidden=128, inner=192, experts=4, k=2, gated=True, bias=False, activation=None):
    def draw(*shape, scale=1.0):
        return _draw(device, dtype, *shape, scale=scale)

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
    if callable(activation):
        activation = Traced(activation, trace(activation, wide, inner))
    return Case(index, leaves, draw(tokens, hidden).detach(), activation or ("silu" if gated else "gelu_tanh"))


def change_hopper(monkeypatch, **rules):
    """Replace some of the rules by which the sm90 kernels are launched."""
    monkeypatch.setitem(GENERATIONS, "sm90", GENERATIONS["sm90"]._replace(**rules))


def check(case, dtype, slack=1):
    # Unfused, every intermediate is rounded, which costs a little more than the kernels are allowed.
    tolerance = slack * TOLERANCE[dtype] * (1 if case.dy.is_cuda else 2)
    expected = case.expected()
    assert_near(case.run(), expected, tolerance)
    with torch.no_grad():
        assert_near({"y": case.forward()}, expected, tolerance)


def assert_near(actual, expected, tolerance):
    assert {name: value.shape for name, value in actual.items()} == {name: expected[name].shape for name in actual}
    errors = {
        name: relative_error(value, expected[name]) if expected[name].any() else value.abs().sum().item()
        for name, value in actual.items()
    }
    assert all(error <= tolerance for error in errors.values()), errors


def assert_identical(first, second):
    differing = [name for name in first if not torch.equal(first[name], second[name])]
    assert not differing, {name: f"{(first[name] != second[name]).sum()} values differ" for name in differing}
