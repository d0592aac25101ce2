"""Runs on chats with pictures learn what TRL's trainers learn on plain Transformers, and have all that text runs do."""

import io
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, set_seed

import hf_moe
from hf_moe.cli import main
from hf_moe.prepare.compiling import blocks, generation
from hf_moe.train import plan
from tests.helpers import perturb, slow_but
from tests.picture_models import COLOURS, FAMILIES, QUESTION, asking, paint, processor_of, save_model, write_chats
from tests.prepare.experts.models import adapt
from tests.ranks import run_ranks
from tests.stand_in_hub import TOKEN, stand_in_hub
from tests.train.commands import IN_WORKSPACE, history, interrupt, same_weights
from tests.train.tasks.runs import ADAPTER, SETTINGS, adapter_in, error_of_change
from tests.train.tasks.test_every_task import trained_weights

pytestmark = IN_WORKSPACE

QWEN = FAMILIES[0]
PARTS = ["text_config", "vision_config"]
TASKS = ["sft", "dpo"]
LEARNING = {"optim": "adamw_torch", "gradient_accumulation_steps": 1, "per_device_train_batch_size": 6}
LEARNING |= {"learning_rate": 1e-2, "save_strategy": "no", "logging_steps": 100}


def furnish(task="sft", family=QWEN, text_rows=(1, 4, 5, 8), **fields):
    """Save the model `moe`, and the task's data in the folder `data`. Return the rows to train on."""
    save_model(family, **fields)
    write_chats("data/held-out.jsonl", count=3, first=100, pairs=task == "dpo")
    return write_chats("data/train.jsonl", text_rows=text_rows, pairs=task == "dpo")


def command(task, *flags, **settings):
    paths = {"model_name_or_path": "moe", "dataset_name": "data/train.jsonl", "output_dir": "out"}
    settings = paths | {"task": task, "eval_dataset_name": "data/held-out.jsonl"} | SETTINGS | settings
    return ["train", *(f"--{key}={value}" for key, value in settings.items()), *flags]


def train(task, *flags, **settings):
    main(command(task, *flags, **settings))


def plain_model(folder="moe"):
    return AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager")


def save_adapter(folder="earlier"):
    """Save an adapter on `moe` of which no factor is zero."""
    adapt(hf_moe.prepare_moe(plain_model()), target_modules=r".*language_model.*q_proj").save_pretrained(folder)


def of_tower(weights):
    return {key: value for key, value in weights.items() if "visual" in key or "vision" in key}


def new_pictures():
    return {colour: paint(f"new/{colour}.png", colour, seed=1000 + seed) for seed, colour in enumerate(COLOURS)}


def named_colours(folder):
    """Return what the model in `folder` answers about new pictures, by Transformers' classes and its own files."""
    model, processor = plain_model(folder), processor_of(folder)
    names = []
    for picture in new_pictures().values():
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([asking(picture)], **options)
        output = model.generate(**inputs, max_new_tokens=12, do_sample=False, use_cache=True)
        names.append(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return names


@pytest.mark.parametrize("family", slow_but(FAMILIES, QWEN))
def test_a_model_learns_to_name_colours_and_so_does_its_export(family, capsys, monkeypatch):
    furnish(family=family, text_rows=(7,))
    train("sft", "--use_peft", lora_modules_to_save="lm_head", max_image_pixels=100, max_steps=100, **LEARNING)
    answers = capsys.readouterr().out.partition("A held-out prompt")[2]
    assert " × <|image" in answers and any(f"tokens ---\n{colour}\n" in answers for colour in COLOURS)
    assert not of_tower(adapter_in("out"))

    main(["export", "out", "merged"])
    assert named_colours("merged") == list(COLOURS)

    main(["eval", "out", "data/held-out.jsonl", "--json", "figures.json"])
    figures = json.loads(Path("figures.json").read_text())
    assert figures["loss"] == pytest.approx(history("out", "eval_loss")[100], rel=1e-3)  # with the run's pixel limit
    assert figures["loss"] < 0.1 < 3 < figures["base_loss"]

    capsys.readouterr()
    main(["chat", "out", "--image", "new/green.png", "--prompt", QUESTION])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n/clear\n/image 'new/blue.png'\n{QUESTION}\n"))
    main(["chat", "merged", "--image", "new/red.png"])
    assert capsys.readouterr().out.split() == ["green", "red", "blue"]


WITHOUT_HF_MOE = """
import sys
import torch
from transformers import AutoModelForImageTextToText
inputs = torch.load("inputs.pt")
output = AutoModelForImageTextToText.from_pretrained("out").generate(**inputs, max_new_tokens=12, do_sample=False)
assert "hf_moe" not in sys.modules
print(output[0, inputs["input_ids"].shape[1] :].tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_trains_in_full_names_colours_without_hf_moe_and_keeps_its_tower(family):
    furnish(family=family, text_rows=(7,))
    train("sft", max_steps=80, **LEARNING | {"learning_rate": 5e-3})
    assert named_colours("out") == list(COLOURS)
    before, after = (of_tower(plain_model(folder).state_dict()) for folder in ("moe", "out"))
    assert before and all(torch.equal(before[key], after[key]) for key in before)

    processor, options = processor_of("out"), {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([asking("new/blue.png")], add_generation_prompt=True, **options)
    torch.save(dict(inputs), "inputs.pt")
    printed = subprocess.run([sys.executable, "-c", WITHOUT_HF_MOE], check=True, stdout=subprocess.PIPE).stdout
    assert processor.decode(json.loads(printed), skip_special_tokens=True) == "blue"


def train_by_trl(task, model, rows, **settings):
    """Train `model` as `train` does, but by TRL's trainer and its collator for pictures, and return it."""

    def for_trl(row):
        turns = {key: row[key] for key in ("prompt", "chosen", "rejected") if key in row}
        turns = turns or {"prompt": row["messages"][:1], "completion": row["messages"][1:]}
        turns["prompt"] = [{"role": "user", "content": QUESTION}] if row["images"] else turns["prompt"]
        return turns | {"images": [Image.open(f"data/{name}").copy() for name in row["images"]]}

    usual = SETTINGS | {"save_strategy": "no", "report_to": "none", "bf16": False, "router_aux_loss_coef": 0.0}
    arguments = getattr(trl, f"{task.upper()}Config")("trl", **usual | settings)
    set_seed(arguments.seed)
    data = {"train_dataset": Dataset.from_list(list(map(for_trl, rows))), "processing_class": processor_of()}
    with mock.patch("trl.trainer.base_trainer.send_telemetry"):
        trainer = getattr(trl, f"{task.upper()}Trainer")(model=model, args=arguments, **data)
    trainer.train()
    return trainer.model


def earlier_adapter():
    return PeftModel.from_pretrained(plain_model(), "earlier", is_trainable=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_three_updates_of_dpo_are_trls(family):
    rows = furnish("dpo", family, text_rows=())
    save_adapter()
    train("dpo", model_name_or_path="earlier")
    expected = train_by_trl("dpo", earlier_adapter().double(), rows)
    assert error_of_change(adapter_in("out"), expected, adapter_in("earlier")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", TASKS)
def test_under_trls_own_trainers_preparing_a_model_changes_nothing_that_it_learns(task, family):
    rows = furnish(task, family, text_rows=())
    save_adapter()
    expected = train_by_trl(task, earlier_adapter(), rows)
    actual = train_by_trl(task, hf_moe.prepare_moe(earlier_adapter()), rows)
    assert error_of_change(actual, expected, adapter_in("earlier")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_of_sft_on_mixed_rows_is_that_of_each_chat_alone(family):
    rows = furnish(family=family)
    save_adapter()
    train("sft", model_name_or_path="earlier", max_steps=1, max_grad_norm=0, per_device_train_batch_size=12)

    model, processor, total, count = earlier_adapter(), processor_of(), 0, 0
    for row in rows:
        question, answer = row["messages"]
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        whole = processor.apply_chat_template([question, answer]).rstrip()
        pictures = [Image.open(f"data/{name}") for name in row["images"]] or None
        inputs = processor(images=pictures, text=[whole], return_tensors="pt")
        learned = len(answer["content"]) + 1  # a token for each letter, and one that ends the turn
        assert prompt.startswith(whole.rpartition(answer["content"])[0])
        logits = model(**inputs).logits[0, -learned - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -learned:], reduction="sum")
        count += learned
    (total / count).backward()
    torch.optim.SGD(model.parameters(), SETTINGS["learning_rate"]).step()
    assert error_of_change(adapter_in("out"), model, adapter_in("earlier")) < 1e-4


@pytest.mark.parametrize("family", slow_but(FAMILIES[:2], QWEN))
@pytest.mark.parametrize("task", slow_but(TASKS, "sft"))
def test_micro_batches_with_pictures_and_without_are_joined_and_learn_the_same(task, family, capsys):
    furnish(task, family, text_rows=(0, 1, 4, 5, 8, 9))
    save_adapter()
    run = partial(train, task, model_name_or_path="earlier", max_steps=2, gradient_accumulation_steps=3)
    run()
    assert "the 3 micro-batches of an update are joined" in capsys.readouterr().out
    run(max_pass_tokens=0, output_dir="apart")
    assert error_of_change(adapter_in("out"), adapter_in("apart"), adapter_in("earlier")) < 1e-4
    assert history("out", "loss") == pytest.approx(history("apart", "loss"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--dataset_streaming"], ["--dataloader_num_workers=1"]])
@pytest.mark.parametrize("task", TASKS)
def test_an_interrupted_run_on_quantized_experts_ends_as_an_unbroken_one(task, flags, monkeypatch, capsys):
    furnish(task, hidden_size=32, moe_intermediate_size=32)
    run = partial(train, task, "--use_peft", "--expert_quantization=mxfp4", *flags, max_steps=5, optim="adamw_torch")
    run("--output_dir=unbroken")
    interrupt(monkeypatch, at_step=4, command=run)
    run()
    assert "Resuming from out/checkpoint-4" in capsys.readouterr().out and same_weights("out", "unbroken", ADAPTER)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("use_peft", [False, True])
def test_the_tower_trains_if_asked_and_exports_as_it_was_trained(use_peft, family):
    furnish(family=family)
    train("sft", "--train_vision_tower", "--gradient_checkpointing", use_peft=use_peft, learning_rate=1)
    if use_peft:
        main(["export", "out", "merged"])
    result = plain_model("merged" if use_peft else "out")
    before, after = of_tower(plain_model().state_dict()), of_tower(result.state_dict())
    linear = [f"{name}.weight" for name, layer in result.named_modules() if isinstance(layer, torch.nn.Linear)]
    assert [key for key in before.keys() & linear if torch.equal(before[key], after[key]) and "patch" not in key] == []

    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor_of().apply_chat_template([asking("data/pictures/0.png")], **options)
    with torch.no_grad():
        torch.testing.assert_close(
            result(**inputs).logits, hf_moe.load_moe("out")(**inputs).logits, atol=1e-4, rtol=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "family", "flags"),
    [
        ("sft", QWEN, ["--train_vision_tower"]),
        ("dpo", "gemma4", ["--train_vision_tower"]),
        ("dpo", QWEN, ["--expert_parallel_size=2"]),
        ("sft", "qwen3_5_moe", ["--expert_parallel_size=2"]),
        ("sft", "gemma4", ["--expert_parallel_size=2", "--train_vision_tower"]),
    ],
)
def test_two_ranks_learn_what_one_does_though_only_one_may_have_a_picture(task, family, flags, workspace):
    furnish(task, family)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 6}
    settings["learning_rate"] = 3e-3  # At a higher one, the steps of Gemma's tiny tower blow up any rounding.
    settings |= {"load_balancing_coef": 0, "average_tokens_across_devices": False}
    run_ranks(2, train_in, workspace, command(task, *flags, **settings), seconds=200)
    alone = [flag for flag in flags if "parallel" not in flag]
    train(task, *alone, **settings | {"gradient_accumulation_steps": 2, "output_dir": "alone"})
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("out", "alone", "moe"))
    assert error_of_change(*weights) < 1e-3


def train_in(folder, argv):
    trained_weights(folder, argv)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_compiling_changes_nothing_that_is_learned_or_answered(family, monkeypatch, capsys):
    furnish(family=family)
    torch.compiler.reset()
    monkeypatch.setattr(blocks, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    monkeypatch.setattr(generation, "SERVED_DEVICES", ("cpu",))
    answers = []
    for flag in ("--output_dir=eager", "--compile"):
        train("sft", "--use_peft", flag, learning_rate=1)
        answers.append(capsys.readouterr().out.partition("The model's answer")[2].partition("Next:")[0])
    assert error_of_change(adapter_in("out"), adapter_in("eager")) < 1e-4
    assert answers[0] == answers[1] != ""


@pytest.mark.slow
def test_an_upload_has_the_processor_and_no_picture_or_path(workspace):
    furnish()
    Path("out").mkdir()
    paint("out/0.png")
    with stand_in_hub(workspace / "home") as hub:
        train("sft", "--push_to_hub", hub_token=TOKEN, dataset_name=workspace / "data/train.jsonl")
        uploaded = hub.files("me/out")
    assert {name for name in uploaded if name.endswith(".png")} <= {"expert_load.png"}
    assert "preprocessor_config.json" in uploaded
    for secret in (str(workspace), "pictures/", "data/"):
        assert [name for name, content in uploaded.items() if secret.encode() in content] == []


@pytest.mark.slow
def test_a_student_learns_from_a_teacher_that_sees_the_pictures():
    furnish()
    perturb(plain_model()).save_pretrained("teacher")
    train("distill", "--use_peft", teacher_model_name_or_path="teacher", max_steps=20, **LEARNING)
    before, after = history("out", "eval_loss").values()
    assert after < before / 2


@pytest.mark.slow
def test_a_dense_model_is_converted_and_learns_from_pictures():
    furnish()
    config = AutoConfig.from_pretrained("moe").to_dict()
    parts = {key: config[key] | {"model_type": config[key]["model_type"].replace("_moe", "")} for key in PARTS}
    dense = AutoConfig.for_model("qwen3_vl", **parts, image_token_id=config["image_token_id"])
    AutoModelForImageTextToText.from_config(dense).save_pretrained("moe")
    train("sft", "--train_vision_tower", num_experts=4, max_steps=80, **LEARNING | {"learning_rate": 3e-3})
    assert named_colours("out") == list(COLOURS)


@pytest.mark.parametrize(("family", "state"), [(QWEN, "on"), ("gemma4", "off")])
def test_only_pictures_that_share_a_row_are_compiled_unasked(family, state, monkeypatch, capsys):
    furnish(family=family)
    monkeypatch.setattr(plan, "choose_compile", lambda *_: plan.Choice(True, "since the run is long"))
    train("sft", "--dry_run")
    assert f"Compile     {state}, since" in capsys.readouterr().out


def test_a_dry_run_shows_the_pictures_tokens_and_what_cannot_apply_is_refused(capsys):
    furnish()
    train("sft", "--dry_run")
    assert f" × <|image_pad|>]<|vision_end|>{QUESTION}" in capsys.readouterr().out and not Path("out").exists()

    write_chats("data/pairs.jsonl", pairs=True)
    write_chats("data/text.jsonl", text_rows=range(12))
    text = {"dataset_name": "data/text.jsonl", "eval_dataset_name": "data/text.jsonl"}
    pairs = {"dataset_name": "data/pairs.jsonl", "eval_dataset_name": "data/pairs.jsonl"}
    for task, settings, message in [
        ("sft", {"model_name_or_path": "dense"}, "line 1: the row has a picture, but dense reads only text"),
        ("reward", pairs | {"model_name_or_path": "dense"}, "line 1: .* --task reward reads only text"),
        ("sft", text | {"train_vision_tower": True}, "no effect, since the data has no pictures"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(task, **settings)
    missing = mock.patch("hf_moe.storage.processors.processor_for_pictures", side_effect=ImportError("torchvision"))
    with missing, pytest.raises(SystemExit, match="line 1: .* needs torchvision. Install it"):
        train("sft")
    Path("moe/preprocessor_config.json").unlink()
    train("sft", "--dry_run", **text)  # Text needs no processor.
    with pytest.raises(SystemExit, match="moe has no processor"):
        train("sft")
