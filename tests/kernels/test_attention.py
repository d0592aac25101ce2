"""Attention within examples, on the kernels and in PyTorch, against a softmax that is written out in float64."""

import os
import subprocess
import sys

import pytest
import torch

from hf_moe.kernels import attention, triton_support, use_kernels
from hf_moe.kernels.attention import attend_within_examples
from hf_moe.kernels.attention.operators import attend_on_triton
from tests.helpers import relative_error

LENGTHS = [1, 70, 3, 200, 1, 1, 37]
CASES = {
    "grouped": {"heads": 4, "key_heads": 2},
    "window": {"window": 20},
    "sinks and window": {"sinks": True, "window": 128},
    "latent": {"width": 192, "value_width": 128},
    "narrow": {"width": 8, "value_width": 8},
    "wide": {"width": 256, "value_width": 256},
    "widest": {"width": 512, "value_width": 512, "key_heads": 1},
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def spans_of(lengths, device):
    lengths = torch.tensor(lengths)
    ends = lengths.cumsum(0)
    return torch.stack([ends - lengths, ends - 1]).repeat_interleave(lengths, dim=1).int().to(device)


def written_out(query, key, value, spans, scale, window, sinks, dropout):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    tokens = torch.arange(len(query), device=query.device)
    distance = tokens[:, None] - tokens
    visible = (spans[0][:, None] == spans[0]) & (distance >= 0) & (distance < (window or len(query)))
    exponentials = (torch.einsum("qnd,knd->nqk", query, key) * scale).exp() * visible
    totals = exponentials.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("nqk,knv->qnv", exponentials / totals, value)


def check(attend, device, dtype, lengths=LENGTHS, heads=2, key_heads=2, width=64, value_width=64, **options):
    tokens = sum(lengths)
    shapes = [(tokens, heads, width), (tokens, key_heads, width), (tokens, key_heads, value_width), (heads,)]
    leaves = [torch.randn(shape, device=device).to(dtype) for shape in shapes[: 3 + options.get("sinks", False)]]
    d_output, results = torch.randn(tokens, heads, value_width, device=device).to(dtype), []
    for function, precision in ((attend, dtype), (written_out, torch.float64)):
        inputs = [leaf.to(precision, copy=True).requires_grad_() for leaf in leaves]
        query, key, value, sinks, *_ = *inputs, None
        output = function(query, key, value, spans_of(lengths, device), width**-0.5, options.get("window"), sinks, 0.0)
        results.append([output, *torch.autograd.grad(output, inputs, d_output.to(precision))])
    errors = [relative_error(actual, expected) for actual, expected in zip(*results, strict=True)]
    assert max(errors) < TOLERANCE[dtype], errors


def check_dropout(attend, device):
    """With one-hot values the output is the matrix of kept weights, from which the gradients follow."""
    spans, leaves = spans_of([40, 24], device), [torch.randn(64, 2, 16, device=device) for _ in range(2)]
    leaves = [leaf.requires_grad_() for leaf in (*leaves, torch.eye(64, device=device)[:, None].repeat(1, 2, 1))]
    output, weights = attend(*leaves, spans, 0.25, None, None, 0.25), written_out(*leaves, spans, 0.25, None, None, 0)
    kept = output.detach() > 0
    assert 0.7 < kept.sum() / (weights > 0).sum() < 0.8 and not torch.equal(kept[:, 0], kept[:, 1])
    probabilities = written_out(*leaves[:2], leaves[2].detach(), spans, 0.25, None, None, 0)
    expected, d_output = torch.einsum("qnk,knv->qnv", probabilities * kept / 0.75, leaves[2]), torch.randn_like(output)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, d_output)] for y in (output, expected)))


@pytest.mark.parametrize("case", CASES)
def test_float32_matches_the_softmax(device, case):
    check(attend_within_examples, device, torch.float32, **CASES[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", [pytest.param(case, marks=pytest.mark.sanitize) for case in CASES])
def test_bfloat16_matches_the_softmax(case):
    check(attend_on_triton, "cuda", torch.bfloat16, **CASES[case])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 256, 512])
def test_one_long_example_in_float16(width):
    check(attend_on_triton, "cuda", torch.float16, lengths=[4099], width=width, value_width=width)


def test_plain_pytorch_runs_when_it_is_chosen_although_triton_could(device, monkeypatch):
    monkeypatch.setattr(triton_support, "triton_obstacle", lambda _: None)
    monkeypatch.setattr(attention, "attend_on_triton", lambda *_: pytest.fail("The kernels were called."))
    with use_kernels("torch"):
        check(attend_within_examples, device, torch.float32)


def test_dropout_drops_the_same_weights_in_backward(device):
    check_dropout(attend_within_examples, device)


@pytest.mark.slow
def test_the_kernels_match_the_softmax_in_tritons_interpreter():
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("head_bytes", [128, 256, 512, 1024])
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [*((capability, torch.bfloat16) for capability in (100, 90, 80, 86)), (86, torch.float32)],
    ids=str,
)
def test_the_tiles_fit_the_shared_memory(capability, dtype, head_bytes, monkeypatch, capsys):
    from hf_moe.kernels.attention import launch
    from tests.kernels.triton_without_gpu import SHARED_KIB, compiling_for

    table = launch.table_for(divmod(capability, 10), 1024 * SHARED_KIB[capability])
    monkeypatch.setattr(launch, "COMPACT_TILES", table)  # which tensors on the CPU take
    heads = torch.zeros(1, 8, head_bytes // dtype.itemsize, dtype=dtype, requires_grad=True)
    with compiling_for(capability):
        attend_on_triton(heads, heads, heads, spans_of([1], "cpu"), 1.0, None, torch.zeros(8), 0.0).sum().backward()
    assert capsys.readouterr().out.count("bytes shared") == len(launch.KernelTiles._fields)


if __name__ == "__main__":
    from tests.kernels.triton_without_gpu import mend_interpreter

    mend_interpreter()
    for options in list(CASES.values())[:5]:
        check(attend_on_triton, "cpu", torch.float32, **options)
    check_dropout(attend_on_triton, "cpu")
