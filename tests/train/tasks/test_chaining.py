"""A run whose model is an adapter goes on from it, on its base as it was trained."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_moe import prepare_moe
from hf_moe.cli import main, parse
from hf_moe.cli.train import recipe_from
from hf_moe.storage.bases import find_base
from hf_moe.train.run import run_recipe
from tests.helpers import perturb, random_ids, slow_but, tiny_moe
from tests.prepare.experts.models import adapt
from tests.train.commands import IN_WORKSPACE, history, interrupt
from tests.train.tasks.runs import command, furnish, save_adapter, save_adapter_of_embeddings, train

pytestmark = IN_WORKSPACE


@pytest.mark.parametrize("flag", slow_but(["--expert_quantization=nf4", "--load_in_4bit"], "--expert_quantization=nf4"))
def test_a_second_stage_begins_where_the_first_ended(flag):
    train("sft", "--use_peft", flag, lora_r=2, output_dir="first", max_steps=1, learning_rate=1)
    train("sft", model_name_or_path="first", max_steps=1)
    first, second = history("first", "eval_loss"), history("out", "eval_loss")
    assert first[0] != pytest.approx(first[1]) and second[0] == pytest.approx(first[1]) != second[1]
    before, after = find_base("first"), find_base("out")
    assert (after.name_or_path, after.expert_format) == (str(Path("moe").resolve()), "nf4")
    assert after.load_in_4bit == before.load_in_4bit


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--use_peft", "--lora_r=16"], "trained with lora_r=4, and cannot go on with 16"),
        (["--use_peft", "--expert_quantization=nf4"], "trained with expert_quantization=None"),
        (["--use_peft", "--lora_target_modules=v_proj"], "covers other weights than lora_target_modules"),
        (["--use_peft=false"], "use_peft is false"),
        (["--output_dir=earlier", "--overwrite"], "earlier"),
    ],
)
def test_what_would_change_the_adapter_is_refused(flags, message):
    save_adapter("earlier")
    with pytest.raises(SystemExit, match=message):
        train("sft", *flags, model_name_or_path="earlier")


def test_the_first_stages_own_keys_are_accepted_and_the_doctor_reads_an_adapter(capsys):
    save_adapter("earlier")
    train("sft", "--use_peft", "--dry_run", model_name_or_path="earlier", lora_r=4, lora_target_modules="q_proj")
    main(["doctor", "earlier"])
    assert capsys.readouterr().out.count("goes on from earlier") == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["stock", "converted"])
def test_the_base_keeps_the_settings_that_the_adapter_was_trained_with(family):
    if family == "converted":
        perturb(tiny_moe()).save_pretrained("moe")
    changed = {"num_experts_per_tok": 3} if family == "stock" else {"rms_norm_eps": 0.1}
    model = prepare_moe(AutoModelForCausalLM.from_pretrained("moe", **changed))
    adapt(model, target_modules=["q_proj"], task_type="CAUSAL_LM").save_pretrained("earlier")
    trained = run_recipe(recipe_from(parse(command("sft", model_name_or_path="earlier", learning_rate=0)))).model
    assert find_base("out").config_overrides == find_base("earlier").config_overrides != {}
    torch.testing.assert_close(trained.eval()(random_ids()).logits, model(random_ids()).logits)


@pytest.mark.slow
def test_a_run_does_not_resume_on_a_changed_adapter_or_base(monkeypatch):
    save_adapter("earlier")
    interrupt(monkeypatch, "dpo", "--model_name_or_path=earlier", at_step=2, command=train)
    shutil.copytree("earlier", "kept")
    shutil.copy("out/checkpoint-2/adapter_model.safetensors", "earlier")
    with pytest.raises(SystemExit, match="weights in earlier have changed"):
        train("dpo", model_name_or_path="earlier")
    shutil.copy("kept/adapter_model.safetensors", "earlier")
    furnish(seed=1)
    with pytest.raises(SystemExit, match="not the model that the adapter earlier was trained on"):
        train("dpo", model_name_or_path="earlier")


def test_the_reference_has_the_adapters_embeddings_too():
    save_adapter_of_embeddings("earlier")
    train("dpo", model_name_or_path="earlier", max_steps=1)
    assert history("out", "eval_loss")[0] == pytest.approx(math.log(2))
