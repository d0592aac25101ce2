import re

import pytest
import torch
from transformers import Qwen3MoeConfig

from hf_moe.cli import main
from hf_moe.kernels import backend, diagnosis
from tests.helpers import tiny_tokenizer

SMALL = ["doctor", "--hidden_size", "64", "--intermediate_size", "64"]


def test_the_cpu_runs_pytorch(capsys):
    main(SMALL)
    cpu = capsys.readouterr().out.split("\n\n")[1]
    assert cpu.startswith("cpu: the kernels need an NVIDIA GPU")
    assert cpu.count("PyTorch, one expert at a time") == cpu.count(" ok ") == 3


def figures(shown):
    """The rows of the table of memory, by name."""
    rows = re.findall(r"^(LoRA.{14}|Whole model)((?: +[\d.]+){6})", shown, re.M)
    return {name.strip(): [float(cell) for cell in cells.split()] for name, cells in rows}


def test_a_model_shows_its_path_and_the_memory_of_each_way_from_its_config_alone(tmp_path, capsys):
    Qwen3MoeConfig(num_hidden_layers=6, dtype="bfloat16").save_pretrained(tmp_path)
    main(["doctor", str(tmp_path)])
    shown = capsys.readouterr().out
    assert "6 layers of 128 experts, top-8" in shown
    assert "fused GEMMs\n" in shown
    ways, experts = figures(shown), 6 * 128 * 3 * 2048 * 768 / 2**30
    whole = experts + (2 * 151936 * 2048 + 6 * (2 * 2048 + 2 * 256 + 128) * 2048) / 2**30
    assert ways["Whole model"][:3] == pytest.approx([4 * whole, 4 * whole, 8 * whole], abs=0.1)
    assert ways["LoRA"][0] - ways["LoRA, nf4"][0] == pytest.approx(experts * (2 - 1 / 2 - 4 / 64), abs=0.1)

    main(["doctor", "qwen3-30b", "--model_name_or_path", str(tmp_path), "--bf16", "false", "--dtype", "float32"])
    shown = capsys.readouterr().out
    assert "taken as 10,000 rows of 2,048 tokens" in shown
    assert "unfused grouped GEMMs, since tensor cores take bfloat16" in shown


def test_a_recipe_shows_its_plan_for_a_card_of_any_size_and_measures_local_data(tmp_path, capsys):
    Qwen3MoeConfig(num_hidden_layers=12, dtype="bfloat16").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 20)

    def shown(*flags):
        main(["doctor", "qwen3-30b", "--model_name_or_path", str(tmp_path), "--gpu_memory", *flags])
        return capsys.readouterr().out

    assert re.search(
        r"of 12 layers stream from the host.*about [5-7].\d GiB at the peak.*of 7.5 GiB", shown("7.5"), re.S
    )
    assert "Experts     all on the GPU" in shown("7.5", "--dataset_name", str(tmp_path / "rows.jsonl"))
    assert "too little: this run needs" in shown("2")
    for wrong in ("0", "nan"):
        with pytest.raises(SystemExit, match="must be a number of GiB above 0"):
            shown(wrong)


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
