import pytest
import torch

from hf_moe.cli import main
from hf_moe.kernels import backend, diagnosis

SMALL = ["doctor", "--hidden_size", "64", "--intermediate_size", "64"]


def test_the_cpu_runs_pytorch(capsys):
    main(SMALL)
    cpu = capsys.readouterr().out.split("\n\n")[1]
    assert cpu.startswith("cpu: the kernels need an NVIDIA GPU")
    assert cpu.count("PyTorch, one expert at a time") == cpu.count(" ok ") == 3


def test_a_wrong_result_fails(monkeypatch, capsys):
    right = diagnosis.expert_ffn
    monkeypatch.setattr(diagnosis, "expert_ffn", lambda x, *a, **k: right(x, *a, **k) * x.dtype.itemsize)
    with pytest.raises(SystemExit, match="wrong results"):
        main(SMALL)
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_gpu_runs_the_kernels(capsys):
    main(SMALL)
    gpu = capsys.readouterr().out.split("\n\n")[2]
    assert all(path in gpu for path in ("fused sm", "few-token kernel", "general kernel"))


@pytest.mark.parametrize(
    ("capability", "default"),
    [((7, 5), "torch"), ((8, 0), "sm80"), ((8, 9), "sm80"), ((9, 0), "sm90"), ((12, 0), "sm80")],
)
def test_each_gpu_gets_what_it_can_run(monkeypatch, capability, default):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this card")
    explain = backend.explain.__wrapped__
    assert explain(0, "auto")[0] == default
    if default != "sm90":
        with pytest.raises(ValueError, match=r"use_kernels\('sm90'\) cannot run on this card"):
            explain(0, "sm90")


def test_unknown_kernels_are_refused():
    with pytest.raises(SystemExit, match="'fast'.*'sm90'"):
        main([*SMALL, "--kernels", "fast"])


def test_blocks_that_end_out_of_order_leave_no_choice_behind():
    first, second = backend.use_kernels("torch"), backend.use_kernels("sm80")
    first.__exit__()
    assert backend._choice == "sm80"
    second.__exit__()
    assert backend._choice == "auto"
