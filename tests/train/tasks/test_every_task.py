"""What every task has: a dry run, resuming, two ranks, and the checks on divergence."""

import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from hf_moe.cli import main, parse
from hf_moe.cli.train import recipe_from
from hf_moe.prepare.compiling import blocks, generation
from hf_moe.train.output.checkpoints import is_complete
from hf_moe.train.recipes.task_keys import TASK_NAMES
from hf_moe.train.run import run_recipe
from tests.helpers import slow_but, tiny_model
from tests.ranks import SECONDS, run_ranks
from tests.train.commands import IN_WORKSPACE, history, interrupt, same_weights, steps
from tests.train.tasks.runs import ADAPTER, adapter_in, command, error_of_change, save_adapter, tokenizer, train

pytestmark = IN_WORKSPACE

TASKS = [name for name in TASK_NAMES if name != "sft"]
STARTS = {
    "adapter": {"model_name_or_path": "earlier"},
    "new-adapter": {"use_peft": True, "expert_quantization": "nf4"},
    "plain-adapter": {"use_peft": True},
    "full": {},
    "dense": {"model_name_or_path": "dense", "num_experts": 4},
}


def start(name):
    if name == "adapter":
        save_adapter("earlier", "nf4")
    if name == "dense":
        tiny_model().save_pretrained("dense")
        tokenizer().save_pretrained("dense")
    return STARTS[name]


@pytest.mark.parametrize("begins", slow_but(["adapter", "new-adapter", "full", "dense"], "adapter"))
@pytest.mark.parametrize("task", slow_but(TASK_NAMES, "dpo"))
def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(task, begins, monkeypatch, capsys):
    last = 3 if begins == "adapter" else 9  # which are several epochs
    run = partial(train, task, **start(begins), max_steps=last, optim="adamw_torch", learning_rate=1e-2)
    run("--output_dir=unbroken")
    interrupt(monkeypatch, at_step=last - 1, command=run)
    run()
    assert f"Resuming from out/checkpoint-{last - 1}" in capsys.readouterr().out
    assert same_weights("out", "unbroken", ADAPTER if "adapter" in begins else "model.safetensors")
    assert len(set(history("out", "grad_norm").values())) == last


@pytest.mark.slow
@pytest.mark.parametrize("begins", ["adapter", "plain-adapter"])
@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(task, begins):
    argv = command(task, **start(begins), max_steps=7, optim="adamw_torch", learning_rate=1e-2)
    run_until_killed([*argv, "--output_dir=unbroken"])
    run_until_killed(argv, "checkpoint-4/trainer_state.json")  # which leaves that checkpoint half written
    assert steps() == [2, 4] and not is_complete(Path("out/checkpoint-4"))
    run_until_killed(argv, "checkpoint-6")  # after updates that no checkpoint holds
    assert is_complete(Path("out/checkpoint-4")) and not Path("out", ADAPTER).exists()
    run_until_killed(argv)
    assert same_weights("out", "unbroken", ADAPTER)
    assert history("out", "grad_norm") == history("unbroken", "grad_norm") and any(history("out", "grad_norm").values())


def run_until_killed(argv, path=None):
    """Run the command in a process of its own, which gets SIGKILL as it is about to write `path`, if one is given."""
    process = multiprocessing.get_context("forkserver").Process(target=die_at, args=(path, Path.cwd(), argv))
    process.start()
    process.join(SECONDS)
    process.kill()
    assert process.exitcode == (-signal.SIGKILL if path else 0)


def die_at(path, folder, argv):
    def watch(event, arguments):
        if path and event in ("open", "os.mkdir") and str(arguments[0]).endswith(path):
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    sys.addaudithook(watch)
    main(argv)


def trained_weights(folder, argv):
    with mock.patch("trl.trainer.base_trainer.send_telemetry", side_effect=AssertionError):
        os.chdir(folder)
        model = run_recipe(recipe_from(parse(argv))).model
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize("begins", ["adapter", "new-adapter", "plain-adapter", "full"])
@pytest.mark.parametrize("task", TASK_NAMES)
def test_two_ranks_train_one_model(task, begins, workspace):
    settings = start(begins) | {"gradient_accumulation_steps": 1}
    first, second = run_ranks(2, trained_weights, workspace, command(task, **settings))
    assert error_of_change(first, second) == 0 and all(history("out", "grad_norm").values())
    if begins == "adapter" and task not in ("grpo", "kto"):  # These draw samples, or estimate a term, on each rank.
        train(task, **settings, per_device_train_batch_size=4, output_dir="alone")
        assert error_of_change(adapter_in("out"), adapter_in("alone"), adapter_in("earlier")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_diverging_run_stops_and_saves_nothing(task):
    with pytest.raises(SystemExit, match="diverged at step"):
        train(task, learning_rate=1e30, max_grad_norm=0, save_steps=1)
    assert not list(Path("out").rglob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_compiling_changes_nothing_that_is_learned(task, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(blocks, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    monkeypatch.setattr(generation, "SERVED_DEVICES", ("cpu",))
    run = partial(train, task, **start("new-adapter"), max_steps=2, learning_rate=1)
    run("--output_dir=eager")
    run("--compile")
    assert history("out", "grad_norm") == pytest.approx(history("eager", "grad_norm"), rel=1e-3)
    assert error_of_change(adapter_in("out"), adapter_in("eager")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_an_adapter_stays_in_float32_on_a_base_in_4_bits_under_autocast(task):
    train(task, "--use_peft", "--load_in_4bit", "--bf16", dtype="bfloat16", max_steps=1)
    assert {weight.dtype for key, weight in adapter_in("out").items() if "lora_" in key} == {torch.float32}
    assert history("out", "grad_norm")[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "distill", "reward"])
def test_a_stream_resumes_in_its_second_epoch(task, monkeypatch):
    run = partial(train, task, "--use_peft", "--dataset_streaming", max_steps=5)
    run("--output_dir=unbroken")
    interrupt(monkeypatch, at_step=4, command=run)
    run()
    assert same_weights("out", "unbroken", ADAPTER)


@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_dry_run_shows_the_rows(task, capsys):
    train(task, "--dry_run")
    assert "user: 0 + 0?<eos>\nassistant: " in capsys.readouterr().out and not Path("out").exists()


@pytest.mark.parametrize(
    ("task", "flag", "message"),
    [
        ("sft", "--dataset_name=dpo.jsonl", "dpo.jsonl, line 1: .* --task dpo"),
        ("dpo", "--dataset_name=sft.jsonl", "sft.jsonl, line 1: .* --task sft"),
        ("dpo", "--dataset_name=moe/chat_template.jinja", "plain text.* --task sft"),
        ("sft", "--dataset_name=grpo.jsonl", "grpo.jsonl, line 1: .* --task grpo"),
        ("dpo", "--dataset_name=kto.jsonl", "--task kto"),
        ("kto", "--dataset_name=dpo.jsonl", "--task dpo"),
        ("grpo", "--dataset_name=dpo.jsonl", "--task dpo"),
        ("grpo", "--dataset_name=sft.jsonl", "--task sft"),
        ("dpo", "--num_generations=4", "num_generations is a setting of --task grpo, not of dpo"),
        ("sft", "--beta=0.1", "beta is a setting of --task dpo.*, not of sft"),
        ("dpo", "--packing", "packing is a setting of --task sft.*, not of dpo"),
        ("dpo", "--loss_type=sigmod", "loss_type must be .* one of sigmoid"),
        ("distill", "--expert_parallel_size=2", "cannot shard the experts"),
    ],
)
def test_what_belongs_to_another_task_is_refused(task, flag, message):
    with pytest.raises(SystemExit, match=message):
        train(task, flag)


@pytest.mark.slow
def test_sft_does_not_import_trl():
    program = f"import sys; from hf_moe.cli import main; main({command('sft')}); assert 'trl' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
