"""Linear attention and the short convolution compute their definitions, in plain PyTorch and on the kernels."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from hf_moe.kernels.mixers import (
    causal_conv,
    causal_conv_step,
    dispatch,
    linear_attention,
    linear_attention_step,
    recurrence,
)
from tests.kernels.mixers import cases

WITHOUT_GPU = [sys.executable, "-m", "tests.kernels.mixers.without_gpu"]
RULES = pytest.mark.parametrize("delta_rule", [True, False], ids=["delta", "mamba"])
# Whether it has the delta rule; then heads, groups, and the widths of keys and values.
QWEN, NEMOTRON = (True, (32, 16, 128, 128)), (False, (64, 8, 128, 64))
LAYERS = {
    "qwen": QWEN,
    "nemotron": NEMOTRON,
    "granite": (False, (48, 1, 128, 64)),
    "narrow-delta": (True, (3, 3, 64, 64)),
    "narrow-keys": (True, (6, 2, 64, 128)),
}


@pytest.fixture
def kernels():
    """The CUDA device. The memory that is handed out next holds NaN, so that a result that was never written shows."""
    junk = [torch.full((size,), torch.nan, device="cuda") for size in [2**17] * 16 + [2**25]]
    assert recurrence.runs_on_triton(junk[0].bfloat16())
    del junk
    return "cuda"


@RULES
@pytest.mark.parametrize("length", [1, 64, 135])
def test_the_reference_recurrence_and_its_gradients(device, delta_rule, length):
    cases.check_recurrence(device, torch.float32, (2, length, 4, 2, 12, 5), delta_rule)


@RULES
def test_the_reference_steps_update_the_state_in_place(delta_rule):
    cases.check_recurrence_steps("cpu", torch.float32, (2, 3, 4, 2, 12, 5), delta_rule)


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("options", [True, False])
def test_the_reference_convolution(length, options):
    cases.check_conv("cpu", torch.float32, (2, length, 5, 4), bias=options, silu=options, packed=options)
    cases.check_conv_steps("cpu", torch.float32, (2, 5, 5, 4), bias=options, silu=options)


@RULES
def test_a_token_of_no_strength_and_an_unused_output_give_finite_gradients(delta_rule):
    inputs = cases.recurrence_inputs("cpu", torch.float32, 1, 9, 2, 1, 4, 4)
    inputs["strength"][:, 3] = 0
    results, expected = (
        cases.with_gradients(
            lambda function=function, **inputs: function(**inputs, delta_rule=delta_rule)[1], inputs, ["query"]
        )
        for function in (linear_attention, cases.recurrence_by_token)
    )
    expected["gradient of strength"][:, 3] = 0
    cases.assert_near(results, expected, torch.float32)


def layer(x, weight, log_decay, strength, seq_idx):
    """A convolution and a delta rule with two heads of width 64."""
    query, key, value = causal_conv(x, weight, silu=True, seq_idx=seq_idx).unflatten(-1, (3, 2, 64)).unbind(2)
    key = torch.nn.functional.normalize(key.float(), dim=-1)
    return linear_attention(query, key, value, log_decay, strength, delta_rule=True, seq_idx=seq_idx)[0]


def layer_inputs(device, length):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    gates = {"log_decay": -torch.rand(2, length, 2, device=device), "strength": torch.rand(2, length, 2, device=device)}
    return cases.conv_inputs(device, dtype, 2, length, 384, 4, bias=False) | gates


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_one_compiled_graph_serves_all_lengths_and_borders(device):
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for index, length in enumerate([70, 128, 201]):
        inputs, seq_idx = layer_inputs(device, length), cases.borders(2, length, device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = cases.with_gradients(partial(compiled, seq_idx=seq_idx), inputs)
        cases.assert_near(results, cases.with_gradients(partial(layer, seq_idx=seq_idx), inputs), inputs["x"].dtype)


def test_a_gpu_on_which_triton_cannot_run_gets_the_reference_and_a_warning(monkeypatch):
    monkeypatch.setattr(dispatch, "backend_for", lambda _: "sm90")
    monkeypatch.setattr(dispatch, "triton_obstacle", lambda _: "there is no C compiler")
    with pytest.warns(UserWarning, match="run in plain PyTorch, since there is no C compiler"):
        cases.check_recurrence("cpu", torch.bfloat16, (1, 9, 2, 1, 64, 64), delta_rule=True)


@pytest.mark.slow
def test_importing_the_kernels_does_not_import_those_in_triton():
    check = "import sys, hf_moe.kernels.mixers; assert not [name for name in sys.modules if 'mixers.triton' in name]"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.slow
def test_the_kernels_compute_their_definitions_in_tritons_interpreter():
    subprocess.run(WITHOUT_GPU, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "86", "90", "100"])
def test_the_kernels_compile_and_fit_the_shared_memory(capability):
    subprocess.run([*WITHOUT_GPU, capability], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_the_recurrence_kernels(kernels, name):
    delta_rule, sizes = LAYERS[name]
    for batch, length in [(2, 1), (1, 64), (2, 135)]:
        cases.check_recurrence(kernels, torch.bfloat16, (batch, length, *sizes), delta_rule)
    cases.check_recurrence_steps(kernels, torch.bfloat16, (3, 4, *sizes), delta_rule)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("delta_rule", "sizes"), [QWEN, NEMOTRON])
def test_stretches_of_a_row_give_the_results_of_the_whole_row(kernels, delta_rule, sizes):
    cases.check_stretches(kernels, torch.bfloat16, sizes, delta_rule)


@pytest.mark.gpu
def test_stretches_of_a_row_whose_restarts_lie_more_than_one_search_apart(kernels):
    delta_rule, sizes = LAYERS["narrow-delta"]
    cases.check_stretches(kernels, torch.bfloat16, sizes, delta_rule, times_as_long=50)


@pytest.mark.gpu
@pytest.mark.parametrize(("delta_rule", "sizes"), [QWEN, NEMOTRON])
def test_on_a_full_gpu_the_kernels_match_the_reference_and_repeat_exactly(kernels, delta_rule, sizes):
    inputs = cases.recurrence_inputs(kernels, torch.bfloat16, 3, 2049, *sizes)
    function = partial(linear_attention, delta_rule=delta_rule, seq_idx=cases.borders(3, 2049, kernels))
    results = cases.with_gradients(function, inputs)
    expected = cases.with_gradients(function, {name: x.float() for name, x in inputs.items()})
    cases.assert_near(results, expected, torch.bfloat16)
    for _ in range(2):
        assert_close(cases.with_gradients(function, inputs), results, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "taps", "bias", "silu", "packed", "frozen"),
    [
        (8192, 4, False, True, True, ["weight"]),
        (8192, 4, False, True, False, ["weight"]),
        (6144, 4, True, True, True, []),
        (2048, 3, False, False, True, ["weight"]),
        (203, 3, True, False, False, []),
    ],
)
def test_the_convolution_kernels(kernels, channels, taps, bias, silu, packed, frozen):
    for length in (1, 131):
        cases.check_conv(kernels, torch.bfloat16, (2, length, channels, taps), bias, silu, packed, frozen)
    cases.check_conv_steps(kernels, torch.bfloat16, (3, 6, channels, taps), bias, silu)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("delta_rule", "sizes"), [QWEN, NEMOTRON])
def test_the_kernels_stay_within_a_row_that_ends_inside_a_chunk(kernels, delta_rule, sizes):
    inputs = cases.recurrence_inputs(kernels, torch.bfloat16, 2, 70, *sizes)
    function = partial(linear_attention, delta_rule=delta_rule, seq_idx=cases.borders(2, 70, kernels))
    expected = cases.with_gradients(function, {name: x.float() for name, x in inputs.items()})
    cases.assert_near(cases.with_gradients(function, inputs), expected, torch.bfloat16)
    cases.check_recurrence_steps(kernels, torch.bfloat16, (2, 1, *sizes), delta_rule)
    cases.check_conv(kernels, torch.bfloat16, (2, 7, 200, 4), bias=True, silu=True, packed=True)
    cases.check_conv_steps(kernels, torch.bfloat16, (2, 4, 200, 4), bias=True, silu=True)


@pytest.mark.gpu
def test_a_cuda_graph_of_a_training_pass_follows_new_borders(kernels):
    inputs = {name: x.detach().requires_grad_() for name, x in layer_inputs(kernels, 200).items()}
    seq_idx = torch.zeros(2, 200, dtype=torch.int32, device=kernels)

    def run():
        output = layer(**inputs, seq_idx=seq_idx)
        return output.detach(), *torch.autograd.grad(output.square().sum(), list(inputs.values()))

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    seq_idx.copy_(cases.borders(2, 200, kernels))
    graph.replay()
    assert_close(results, run(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_of_a_compiled_step_advances_its_states(kernels):
    inputs = layer_inputs(kernels, 5)
    conv_state, state = inputs["x"].new_zeros(2, 384, 4), torch.zeros(2, 2, 64, 64, device=kernels)

    @torch.compile(fullgraph=True)
    def step(x, log_decay, strength):
        mixed = causal_conv_step(x, inputs["weight"], silu=True, state=conv_state)
        query, key, value = mixed.unflatten(-1, (3, 2, 64)).unbind(2)
        key = torch.nn.functional.normalize(key.float(), dim=-1)
        return linear_attention_step(query, key, value, log_decay, strength, delta_rule=True, state=state.mT)

    rows = [inputs[name] for name in ("x", "log_decay", "strength")]
    token = [row[:, :1].clone() for row in rows]
    outputs = [step(*token)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step(*token)
    for at in range(1, 5):
        for part, row in zip(token, rows, strict=True):
            part.copy_(row[:, at : at + 1])
        graph.replay()
        outputs.append(output.clone())
    cases.assert_near({"output": torch.cat(outputs, 1)}, {"output": layer(**inputs, seq_idx=None)}, torch.bfloat16)


@pytest.mark.gpu
def test_kernels_that_were_compiled_wrongly_are_refused(kernels, monkeypatch):
    from hf_moe.kernels.mixers.triton import recurrence as launcher
    from hf_moe.kernels.mixers.triton.verification import verify

    verify.cache_clear()
    monkeypatch.setattr(launcher, "_sum_bundles", lambda gradient: 1.1 * gradient.sum(3))
    with pytest.raises(RuntimeError, match="has compiled the kernels of the recurrent layers wrongly"):
        layer(**layer_inputs(kernels, 9), seq_idx=None)
