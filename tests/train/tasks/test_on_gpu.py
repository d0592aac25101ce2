"""Every task runs on a GPU with its defaults, in bfloat16 on NF4 experts, and learns what the PyTorch path does."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from hf_moe.kernels import use_kernels
from hf_moe.train.recipes.task_keys import TASK_NAMES
from tests.train.commands import history, interrupt
from tests.train.tasks import runs
from tests.train.tasks.runs import adapter_in, error_of_change

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Routing has collapsed")]

# The two paths round differently, and a token near a tie may then take another expert. A wrong gradient errs by 1.
TOLERANCE = 0.15


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The working directory, with a model whose widths the kernels take, an adapter on it, and each task's data."""
    monkeypatch.chdir(tmp_path)
    runs.furnish(hidden_size=128, moe_intermediate_size=128, head_dim=64, num_hidden_layers=4, initializer_range=0.05)
    AutoModelForCausalLM.from_pretrained("moe", dtype=torch.bfloat16).save_pretrained("moe")
    runs.save_adapter("earlier", "nf4")


def train(task, *flags, **settings):
    runs.train(task, *flags, **{"model_name_or_path": "earlier", "use_cpu": False, "learning_rate": 0.01} | settings)


def assert_learns_as_the_pytorch_path(task, *flags, start, **settings):
    """Compare the run in `out` with the same one on PyTorch's operations."""
    gradients = history("out", "grad_norm")
    assert len(gradients) == 3 and all(0 < norm < math.inf for norm in gradients.values())
    if task == "grpo":  # Rounding changes what it samples.
        assert max(history("out", "routing/differing_choices").values()) < 0.1
        assert history("out", "kl")[1] < 1e-3
        return
    with use_kernels("torch"):
        train(task, *flags, **settings, output_dir="plain")
    ours, plain = ({key: w for key, w in adapter_in(folder).items() if key in start} for folder in ("out", "plain"))
    error = error_of_change(ours, plain, start)
    print(f"{task}: error {error:.3f}, losses {history('out', 'loss')} and {history('plain', 'loss')}")
    assert error < TOLERANCE


def assert_same_change(folder, other):
    """Compare two runs on the same kernels, which may still add some terms in another order."""
    start = adapter_in("earlier")
    first, second = ({key: adapter_in(each)[key] for key in start} for each in (folder, other))
    assert error_of_change(first, second, start) < 0.05


@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_task_goes_on_from_an_adapter_on_our_kernels(task):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        train(task)
    assert_learns_as_the_pytorch_path(task, start=adapter_in("earlier"))
    assert any(event.key.startswith(("hf_moe_sm90", "hf_moe_sm80")) for event in trace.key_averages())


@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_task_learns_the_same_on_offloaded_experts(task):
    teacher = {"teacher_model_name_or_path": "moe"} if task == "distill" else {}
    train(task, **teacher, max_steps=2, output_dir="resident")
    train(task, **teacher, max_steps=2, offload_experts=True)
    assert_same_change("out", "resident")


def test_compiled_dpo_with_a_new_adapter_starts_at_its_reference():
    torch.compiler.reset()
    new = {"model_name_or_path": "moe", "use_peft": True, "expert_quantization": "nf4"}
    train("dpo", "--compile", **new)
    assert history("out", "loss")[1] == pytest.approx(math.log(2), abs=0.05)
    from_zero = {key: torch.zeros_like(weight) for key, weight in adapter_in("out").items() if "lora_B" in key}
    assert_learns_as_the_pytorch_path("dpo", **new, start=from_zero)


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_an_interrupted_run_ends_where_an_unbroken_one_does(task, monkeypatch):
    train(task, output_dir="unbroken")
    interrupt(monkeypatch, task, at_step=2, command=train)
    train(task)
    assert_same_change("out", "unbroken")
