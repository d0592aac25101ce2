"""The experts on a large batch of generation, against a loop."""

import pytest
import torch

from hf_moe.kernels.formats import FORMATS
from tests.kernels.cases import TOLERANCE, assert_near, make
from tests.kernels.dry_run import dry_run
from tests.kernels.test_projections import BF16, FP16, FP32, KINDS, SLACK

BATCH = {"tokens": 70, "experts": 40, "k": 5}


def skewed(case):
    """Give experts from 70 rows down to none, and skip some assignments."""
    scores = torch.randn(70, 42, device=case.index.device) + torch.linspace(4, -4, 42, device=case.index.device)
    case.index = torch.tensor([0, 1, 2, -1, 40, *range(3, 40)], device=scores.device)[scores.topk(5).indices]
    case.index[:, 0] = 7
    return case


@torch.no_grad()
def check(case, dtype):
    y = case.forward()
    assert_near({"y": y}, {"y": case.loop()}, SLACK * TOLERANCE[dtype])
    assert torch.equal(y, case.forward())


@pytest.mark.parametrize(
    ("tokens", "hidden", "kernel"),
    [(8, 128, "few_tokens"), (8, 2048, "batched_tokens"), (70, 128, "batched_tokens"), (200, 128, "sm90_up")],
)
def test_the_rows_for_an_expert_and_the_width_choose_the_kernel(tokens, hidden, kernel):
    with dry_run("sm90") as gpu, torch.no_grad():
        make("cpu", BF16, **BATCH | {"tokens": tokens}, hidden=hidden, inner=64).quantize("nf4").forward()
    assert f"hf_moe_{kernel}" in [source.name for source in gpu.loaded]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("format", "rank"), [(None, 21), ("nf4", 4)])
def test_ragged_widths_and_uneven_loads(kind, format, rank):
    widths = {"hidden": 320, "inner": 192} if format else {"hidden": 200, "inner": 328}
    case = skewed(make("cuda", BF16, **BATCH, **widths, **KINDS[kind]))
    check((case.quantize(format) if format else case).adapt(rank), BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format):
    check(make("cuda", FP16, **BATCH, hidden=384, inner=256).quantize(format), FP16)


@pytest.mark.gpu
def test_float32_under_autocast():
    case = make("cuda", FP32, **BATCH).adapt(4)
    with torch.no_grad():
        expected = case.loop()
        with torch.autocast("cuda", BF16):
            assert_near({"y": case.forward()}, {"y": expected}, SLACK * TOLERANCE[BF16])
