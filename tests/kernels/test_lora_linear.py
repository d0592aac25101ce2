"""The operator for a frozen dense layer with LoRA, against the three linear maps that it stands for."""

import pytest
import torch
from torch.nn.functional import linear

from hf_moe.kernels.ops.lora_linear import lora_linear
from tests.kernels.cases import TOLERANCE, assert_near
from tests.kernels.dry_run import dry_run

WIDE = 2056  # Hopper's GEMM takes this width, which no tile divides.
SIZES = {  # tokens, in, out, rank
    "wide result": (300, 136, WIDE, 8),
    "wide input": (129, WIDE, 72, 24),
    "a rank of two steps": (70, WIDE, 2880, 72),
    "many tiles for each block": (4100, 64, 4096, 16),
    "one token": (1, WIDE, WIDE, 16),
    "an odd width": (33, 100, WIDE, 8),
    "an odd rank": (33, WIDE, WIDE, 5),
}


def operands(device, dtype, tokens, depth, width, rank):
    shapes = {"x": (1, tokens, depth), "weight": (width, depth), "bias": (width,)}
    shapes |= {"first": (rank, depth), "second": (rank, width)}
    drawn = {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}
    return drawn | {"weight": drawn["weight"] / depth**0.5, "first": drawn["first"] / (depth * rank) ** 0.5}


def fused(x, weight, bias, first, second):
    return lora_linear(x, weight, bias, first, second)[0]


def one_by_one(x, weight, bias, first, second):
    return linear(x, weight, bias) + linear(x, first) @ second


def results(function, given, dy):
    trained = {name: given[name].detach().requires_grad_() for name in ("x", "first", "second")}
    y = function(**given | trained)
    return {"y": y.detach()} | dict(zip(trained, torch.autograd.grad(y, [*trained.values()], dy), strict=True))


def check(given):
    dy = given["x"].new_empty(*given["x"].shape[:-1], len(given["weight"])).normal_()
    exact = {name: value if value is None else value.double() for name, value in given.items()}
    assert_near(results(fused, given, dy), results(one_by_one, exact, dy.double()), TOLERANCE[dy.dtype])


@pytest.mark.sanitize
@pytest.mark.parametrize("size", SIZES)
def test_the_result_and_the_gradients(gpu, size):
    check(operands(gpu, torch.bfloat16, *SIZES[size]) | {"bias": None})


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_every_dtype_with_a_bias(anywhere, dtype):
    check(operands(anywhere, dtype, *SIZES["wide result"]))


def test_operands_with_gaps(anywhere):
    given = operands(anywhere, torch.bfloat16, 20, WIDE, WIDE, 8)
    check({name: value.repeat_interleave(2, -1)[..., ::2] for name, value in given.items()})


@pytest.mark.parametrize(
    ("backend", "dtype", "size", "launches"),
    [
        ("sm90", torch.bfloat16, "one token", 2),
        ("sm90", torch.float16, "wide result", 1),
        ("sm90", torch.bfloat16, "wide input", 1),
        ("sm90", torch.bfloat16, "an odd width", 0),
        ("sm90", torch.bfloat16, "an odd rank", 0),
        ("sm90", torch.float32, "one token", 0),
        ("sm80", torch.bfloat16, "one token", 0),
    ],
)
def test_hoppers_gemm_takes_the_wide_products_that_it_can_read(backend, dtype, size, launches):
    given = operands("cpu", dtype, *SIZES[size])
    with dry_run(backend) as gpu:
        results(fused, given, one_by_one(**given))
    assert gpu.launched == ["hf_moe_sm90_linear"] * launches
