"""Inputs for the mixers' operations, their definitions token by token, and a comparison of results and gradients."""

from functools import partial
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.testing import assert_close

from hf_moe.kernels.mixers import causal_conv, causal_conv_step, linear_attention, linear_attention_step

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
"""The greatest error of a whole tensor, relative to its norm."""


def borders(batch, length, device):
    """Examples start at a chunk's first and last token and next to each other. The last row holds only one."""
    starts = torch.zeros(batch, length, dtype=torch.int32, device=device)
    starts[: max(batch - 1, 1), [at for at in (5, 6, 8, 64, 127, 300, 701) if at < length]] = 1
    return starts.cumsum(1).int()


def recurrence_inputs(device, dtype, batch, length, heads, groups, key_width, value_width):
    """The heads' decays range from almost none to forgetting nearly all at each token. Keys overlap a lot."""
    random = partial(torch.randn, device=device)
    shared = random(groups, key_width)
    query, key = (functional.normalize(random(batch, length, groups, key_width) + shared, dim=-1) for _ in range(2))
    rates = torch.logspace(-3, 1, heads, device=device)
    return {
        "query": query.to(dtype),
        "key": key.to(dtype),
        "value": random(batch, length, heads, value_width, dtype=dtype),
        "log_decay": -rates * functional.softplus(random(batch, length, heads)),
        "strength": (2 * random(batch, length, heads)).sigmoid(),
        "state": random(batch, heads, value_width, key_width),
    }


def recurrence_by_token(query, key, value, log_decay, strength, state, delta_rule, seq_idx=None):
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    outputs = []
    for t, (q, k, v, g, beta) in enumerate(
        zip(*(x.unbind(1) for x in (query, key, value, log_decay, strength)), strict=True)
    ):
        if seq_idx is not None and t > 0:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        state = state * g.exp()[..., None, None]
        if delta_rule:
            v = v - torch.einsum("bhvk,bhk->bhv", state, k)
        state = state + torch.einsum("bh,bhv,bhk->bhvk", beta, v, k)
        outputs.append(torch.einsum("bhvk,bhk->bhv", state, q))
    return torch.stack(outputs, 1), state


def conv_inputs(device, dtype, batch, length, channels, taps, bias):
    random = partial(torch.randn, device=device, dtype=dtype)
    inputs = {"x": random(batch, length, channels + 8)[..., 8:], "weight": random(channels, taps)}
    return inputs | ({"bias": random(channels)} if bias else {})


def conv_by_example(x, weight, bias=None, silu=False, seq_idx=None):
    def convolve(example):
        padded = functional.pad(example.T, (weight.shape[1] - 1, 0))
        return functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).T

    rows = []
    for index, row in enumerate(x):
        lengths = len(row) if seq_idx is None else seq_idx[index].unique(return_counts=True)[1].tolist()
        rows.append(torch.cat([convolve(example) for example in row.split(lengths)]))
    return functional.silu(torch.stack(rows)) if silu else torch.stack(rows)


def with_gradients(function, inputs, frozen=()):
    """Return the outputs, and the inputs' gradients under a loss that is random but the same at every call."""
    inputs = {name: x.detach().requires_grad_(name not in frozen) for name, x in inputs.items()}
    outputs = function(**inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    torch.autograd.backward(outputs, [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs])
    gradients = {f"gradient of {name}": x.grad for name, x in inputs.items() if x.requires_grad}
    return {f"output {index}": x.detach() for index, x in enumerate(outputs)} | gradients


def assert_near(results, expected, dtype):
    errors = {name: ((results[name] - x).norm() / x.norm().clamp(1e-30)).item() for name, x in expected.items()}
    assert all(error < TOLERANCES[dtype] for error in errors.values()), errors


def in_float64(inputs):
    return {name: x.double() for name, x in inputs.items()}


def check_recurrence(device, dtype, shape, delta_rule, function=linear_attention):
    inputs = recurrence_inputs(device, dtype, *shape)
    options = {"delta_rule": delta_rule, "seq_idx": borders(*shape[:2], device)}
    results = with_gradients(partial(function, **options), inputs)
    expected = with_gradients(partial(recurrence_by_token, **options), in_float64(inputs))
    for each in (results, expected):  # Errors that lean one way would add up in this, which A_log's gradient is.
        each["gradient of the rates"] = (each["gradient of log_decay"] * inputs["log_decay"]).sum(1)
    assert_near(results, expected, dtype)


def check_stretches(device, dtype, sizes, delta_rule, times_as_long=1):
    """However many stretches the kernels cut a row into, they give the bits of a scan of the whole row."""
    from hf_moe.kernels.mixers.triton import recurrence as launcher

    starts_by_row = [(3, 64, 191, 192, 400), (200,), (330,), ()]
    seq_idx = torch.stack([torch.bucketize(torch.arange(410), torch.tensor(row), right=True) for row in starts_by_row])
    seq_idx = seq_idx.repeat_interleave(times_as_long, 1).to(device)
    function = partial(linear_attention, delta_rule=delta_rule, seq_idx=seq_idx)
    inputs = recurrence_inputs(device, dtype, *seq_idx.shape, *sizes)

    def results(stretches):
        heads, _, _, width = sizes
        with patch.object(launcher, "SCAN_PROGRAMS", stretches * len(seq_idx) * heads * width // 64):
            return with_gradients(function, inputs)

    in_stretches = [results(count) for count in (7, 3)]  # These come first, so that they find no results in memory.
    assert_close(in_stretches, [results(1)] * 2, rtol=0, atol=0)


def check_recurrence_steps(device, dtype, shape, delta_rule, step=linear_attention_step):
    inputs = recurrence_inputs(device, dtype, *shape)
    output, last_state = recurrence_by_token(**in_float64(inputs), delta_rule=delta_rule)
    state = inputs.pop("state")
    state = state.mT.contiguous().mT if delta_rule else state  # as Transformers caches it
    tokens = zip(*(x.split(1, 1) for x in inputs.values()), strict=True)
    outputs = torch.cat([step(*token, delta_rule=delta_rule, state=state) for token in tokens], 1)
    assert_near({"output": outputs, "state": state}, {"output": output, "state": last_state}, dtype)


def check_conv(device, dtype, shape, bias, silu, packed, frozen=(), function=causal_conv):
    inputs = conv_inputs(device, dtype, *shape, bias)
    options = {"silu": silu, "seq_idx": borders(*shape[:2], device) if packed else None}
    results = with_gradients(partial(function, **options), inputs, frozen)
    assert_near(results, with_gradients(partial(conv_by_example, **options), in_float64(inputs), frozen), dtype)


def check_conv_steps(device, dtype, shape, bias, silu):
    inputs = conv_inputs(device, dtype, *shape, bias)
    expected = conv_by_example(**in_float64(inputs), silu=silu)
    x, taps = inputs.pop("x"), shape[-1]
    state = x.new_zeros(len(x), x.shape[2], taps)
    outputs = torch.cat([causal_conv_step(token, **inputs, silu=silu, state=state) for token in x.split(1, 1)], 1)
    assert_near({"output": outputs}, {"output": expected}, dtype)
    assert torch.equal(state, x[:, -taps:].mT)
