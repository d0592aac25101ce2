"""Under expert parallelism a task learns what it does under plain data parallelism on as many ranks."""

import math
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import distributed

from tests.ranks import run_ranks
from tests.train.commands import IN_WORKSPACE, history, interrupt
from tests.train.tasks.runs import error_of_change, save_adapter_of_embeddings, train
from tests.train.tasks.test_every_task import start

pytestmark = [*IN_WORKSPACE, pytest.mark.slow]

# A third of all tokens end a completion, so that the ranks finish generating at different steps.
ENDS_EARLY = {"generation_kwargs": f'{{"eos_token_id": {list(range(0, 255, 3))}}}', "max_completion_length": 12}


def plain_and_sharded(folder, task, settings):
    """The sharded run is interrupted, and so also shows that it resumes with the same reference."""
    os.chdir(folder)
    train(task, **settings, output_dir="plain")
    with pytest.MonkeyPatch.context() as patch:
        interrupt(patch, at_step=2, command=lambda: train(task, **settings, expert_parallel_size=2))
    distributed.barrier()
    train(task, **settings, expert_parallel_size=2)


def weights_in(folder):
    return load_file(*Path(folder).glob("*model.safetensors"))


@pytest.mark.parametrize(
    ("task", "begins"),
    [
        *(("dpo", begins) for begins in ("adapter", "new-adapter", "full", "dense")),
        *((task, begins) for task in ("kto", "reward", "grpo") for begins in ("adapter", "full")),
    ],
)
def test_two_ranks_that_share_the_experts_train_as_two_replicas_do(task, begins, workspace):
    settings = start(begins) | {"gradient_checkpointing": True} | (ENDS_EARLY if task == "grpo" else {})
    run_ranks(2, plain_and_sharded, workspace, task, settings)
    assert (Path("out/checkpoint-2") / "optimizer_0").is_dir()
    assert task != "grpo" or max(history("out", "completions/mean_length").values()) < 8
    assert all(history("plain", "grad_norm").values())
    assert history("out", "grad_norm") == pytest.approx(history("plain", "grad_norm"), rel=1e-3)
    assert error_of_change(weights_in("out"), weights_in("plain"), weights_in("plain/checkpoint-2")) < 1e-3


def sharded_dpo_from(folder, adapter):
    os.chdir(folder)
    train("dpo", model_name_or_path=adapter, max_steps=1, expert_parallel_size=2)


def test_the_reference_of_a_sharded_model_has_the_adapters_embeddings_too(workspace):
    save_adapter_of_embeddings("earlier")
    run_ranks(2, sharded_dpo_from, workspace, "earlier")
    assert history("out", "eval_loss")[0] == pytest.approx(math.log(2))
