"""What a run decides before it loads a weight, and what a resumed run takes over from its beginning."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_moe.cli import main
from hf_moe.train.arguments import training_arguments
from hf_moe.train.inheritance import inherit
from hf_moe.train.plan import choose_compile, make_plan
from hf_moe.train.recipes.presets import shipped
from hf_moe.train.recipes.recipe import read_recipe
from tests.released.adapter_runs import COMMANDS
from tests.stand_in_hub import stand_in_hub
from tests.stock_models import tiny_stock
from tests.train.commands import IN_WORKSPACE, furnish_stock, interrupt, same_weights, train

pytestmark = IN_WORKSPACE

RELEASED = Path(__file__).parents[1] / "released/0.1.0-3b34a6b"
ADAPTER = "adapter_model.safetensors"


def on(device, **wrappers):
    return SimpleNamespace(
        device=torch.device(device), **dict.fromkeys(("torch_compile", "deepspeed", "fsdp")) | wrappers
    )


@pytest.mark.parametrize(
    ("asked", "arguments", "updates", "work", "expected"),
    [
        ("auto", on("cuda"), 2000, 48, True),
        ("auto", on("cuda"), 10, 8 * 48, False),
        ("auto", on("cuda"), 300, 6, False),
        ("auto", on("cpu"), 10**6, 48, False),
        ("auto", on("cuda", torch_compile=True), 10**6, 48, False),
        (True, on("cpu"), 1, 1, True),
        (False, on("cuda"), 10**6, 48, False),
    ],
)
def test_a_gpu_run_is_compiled_if_it_is_long(monkeypatch, asked, arguments, updates, work, expected):
    monkeypatch.setattr("hf_moe.train.plan.triton_obstacle", lambda _: None)
    assert choose_compile(asked, arguments, arguments.device.type == "cuda", updates, work).on is expected


@pytest.mark.parametrize("asked", ["auto", True])
def test_a_run_that_cannot_compile_says_why_and_goes_on(monkeypatch, asked):
    monkeypatch.setattr("hf_moe.train.plan.triton_obstacle", lambda _: "there is no C compiler")
    assert choose_compile(asked, on("cuda"), True, 10**6, 48) == (False, "since there is no C compiler")


@pytest.mark.parametrize(("written", "value"), [(None, "auto"), ("Auto", "auto"), ("true", True), ("false", False)])
def test_compile_is_auto_true_or_false(written, value):
    assert read_recipe("recipe.yaml", {"compile": written} if written else {}).model.compile == value


@pytest.mark.parametrize("name", shipped("recipes"))
def test_no_shipped_recipe_cuts_a_chat(name):
    assert read_recipe(name, {"dataset_name": "a"}).data.max_length is None


def test_a_released_run_keeps_its_defaults_through_a_second_stop_and_a_new_run_takes_todays(workspace, monkeypatch):
    shutil.copytree(RELEASED, workspace, dirs_exist_ok=True)
    command = [*COMMANDS["qlora"].split(), "--resume_from_checkpoint", "--save_steps=1"]
    interrupt(monkeypatch, command, at_step=3, command=main)
    assert json.loads(Path("qlora/checkpoint-3/run.json").read_text())["defaults"] == "0.1.0"
    main([word for word in command if word != "--resume_from_checkpoint"])
    torch.testing.assert_close(load_file(f"qlora/{ADAPTER}"), load_file("qlora-end.safetensors"), atol=1e-4, rtol=0)

    flags = {"model_name_or_path": "moe", "dataset_name": "chats.jsonl", "output_dir": "qlora", "overwrite": "true"}
    recipe, inherited = inherit(read_recipe("qwen3-30b", flags))
    plan = make_plan(recipe, training_arguments(recipe), inherited)
    assert (plan.model.load_balancing_coef, plan.data_settings.max_length) == (0, None)
    assert "shared_expert.up_proj" in plan.model.lora.target_modules


def edit_the_config():
    config = Path("moe/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))


def edit_one_weight():
    weights = {key: weight.clone() for key, weight in load_file("moe/model.safetensors").items()}
    weights["model.norm.weight"][-1] += 1
    save_file(weights, "moe/model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("use_peft", ["false", "true"])
def test_a_run_does_not_resume_on_a_folder_that_has_changed(monkeypatch, use_peft):
    furnish_stock(intermediate_size=256)  # so that samples of the file miss most of it
    shutil.copytree("moe", "original")
    interrupt(monkeypatch, f"--use_peft={use_peft}", at_step=2)
    for edit in (edit_the_config, edit_one_weight):
        edit()
        for flags in ([], ["--resume_from_checkpoint"]):
            with pytest.raises(SystemExit, match="weights in moe have changed since out/checkpoint-2.*config.json"):
                train(f"--use_peft={use_peft}", *flags)
        shutil.copytree("original", "moe", dirs_exist_ok=True)
    interrupt(monkeypatch, f"--use_peft={use_peft}", at_step=2)


def test_a_run_resumes_on_the_commit_that_it_began_with(workspace, monkeypatch):
    def publish(hub, seed):
        tiny_stock(seed=seed).save_pretrained("moe")
        hub.commit("me/base", {path.name: path.read_bytes() for path in Path("moe").iterdir()})

    furnish_stock()
    run = ["--use_peft", "--model_name_or_path=me/base", "--max_steps=3"]
    with stand_in_hub(workspace / "home") as hub:
        publish(hub, seed=0)
        train(*run, "--output_dir=unbroken")
        interrupt(monkeypatch, *run, at_step=2)
        publish(hub, seed=1)
        train(*run)
        first = next(iter(hub.commits))
    assert same_weights("out", "unbroken", ADAPTER)
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == first
