"""Every task learns the same with the experts offloaded: its model's, its reference's and its teacher's."""

import pytest

from hf_moe.cli import parse
from hf_moe.cli.train import recipe_from
from hf_moe.prepare.offload import offloaded_parameters
from hf_moe.train.recipes.task_keys import TASK_NAMES
from hf_moe.train.run import run_recipe
from tests.helpers import slow_but, tiny_model
from tests.train.commands import IN_WORKSPACE, history, interrupt, same_weights
from tests.train.tasks import runs
from tests.train.tasks.runs import ADAPTER, command, train

pytestmark = IN_WORKSPACE


@pytest.fixture(autouse=True)
def more_layers_than_buffers(workspace):
    runs.furnish(num_hidden_layers=4)


def trainer_of(task, **settings):
    return run_recipe(recipe_from(parse(command(task, **settings, offload_experts=True))))


def is_offloaded(model):
    return bool(list(offloaded_parameters(model)))


@pytest.mark.parametrize("format", slow_but([None, "nf4"], "nf4"))
@pytest.mark.parametrize("task", slow_but(TASK_NAMES, "dpo"))
def test_a_task_learns_the_same_on_offloaded_experts(task, format):
    runs.save_adapter("earlier", format)
    settings = {"model_name_or_path": "earlier", "max_steps": 2}
    train(task, **settings, output_dir="resident")
    assert is_offloaded(trainer_of(task, **settings).model)
    assert same_weights("out", "resident", ADAPTER) and any(history("out", "grad_norm").values())


@pytest.mark.slow
@pytest.mark.parametrize("student", [{"model_name_or_path": "dense", "num_experts": 4}, {"use_peft": True}])
@pytest.mark.parametrize("teacher", [["moe", None], ["moe", "nf4"], ["earlier", None]])
def test_an_offloaded_teacher_teaches_the_same(teacher, student):
    runs.save_adapter("earlier", "nf4")
    tiny_model(seed=5).save_pretrained("dense")
    runs.tokenizer().save_pretrained("dense")
    name, format = teacher
    settings = student | {"teacher_model_name_or_path": name, "teacher_expert_quantization": format or "null"}
    train("distill", **settings, output_dir="resident")
    assert is_offloaded(trainer_of("distill", **settings).teacher)
    assert same_weights("out", "resident", ADAPTER if "use_peft" in student else "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "kto", "grpo"])
def test_the_reference_of_a_model_that_trains_in_full_is_offloaded(task):
    train(task, output_dir="resident")
    assert is_offloaded(trainer_of(task).ref_model) and same_weights("out", "resident")


@pytest.mark.slow
def test_an_interrupted_run_may_go_on_offloaded(monkeypatch):
    train("dpo", "--use_peft", output_dir="unbroken")
    interrupt(monkeypatch, "dpo", "--use_peft", at_step=2, command=train)
    train("dpo", "--use_peft", offload_experts=True)
    assert same_weights("out", "unbroken", ADAPTER)
