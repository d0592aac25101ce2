"""A run that joins its micro-batches learns what it would have learned from them one at a time."""

import json
import os
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from hf_moe.prepare.losses import chunked_loss
from hf_moe.train.passes.joining import divide
from tests.helpers import relative_error, slow_but, tiny_model, tiny_tokenizer
from tests.ranks import run_ranks
from tests.stock_models import tiny_stock
from tests.stock_vision_models import tiny_vision_model
from tests.train.commands import IN_WORKSPACE, history, interrupt, same_weights, train

pytestmark = IN_WORKSPACE

SLIDING = {"sliding_window": 6}
MODELS = {
    "converted": lambda: tiny_model(),
    "mixtral": lambda: tiny_stock(**SLIDING),
    "gpt_oss": lambda: tiny_stock("gpt_oss", **SLIDING),
    "qwen3_5": lambda: tiny_stock("qwen3_5_moe_text", layer_types=["linear_attention", "full_attention"]),
    "nemotron_h": lambda: tiny_stock("nemotron_h", hybrid_override_pattern="ME*E", num_hidden_layers=4),
    "lfm2_moe": lambda: tiny_stock("lfm2_moe"),
    # Such a class has the Trainer take the mean of the micro-batches' means.
    "qwen3_5 with a tower": lambda: tiny_vision_model(
        "qwen3_5_moe", layer_types=["linear_attention", "full_attention"]
    ),
}
ONE_AT_A_TIME = ("--max_pass_tokens", "0", "--output_dir", "apart")


def furnish(name="mixtral"):
    """Write a model, examples of uneven length, and a recipe of plain SGD with heavy router losses."""
    MODELS[name]().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    random = Random(0)
    rows = [{"prompt": "ab" * random.randint(1, 6), "completion": f" {n}" * random.randint(1, 9)} for n in range(80)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("recipe.yaml").write_text(
        "model_name_or_path: base\ndataset_name: rows.jsonl\noutput_dir: out\nuse_cpu: true\nmax_steps: 2\n"
        "per_device_train_batch_size: 2\ngradient_accumulation_steps: 4\noptim: sgd\nlearning_rate: 0.1\n"
        "max_grad_norm: 0\nlogging_steps: 1\nsave_steps: 1\nmoe: {load_balancing_coef: 1.0, z_loss_coef: 0.1}\n"
    )


def assert_same_training():
    """Compare the second update, which also depends on the first."""
    changes = []
    for folder in ("out", "apart"):
        before, after = (load_file(f"{folder}/checkpoint-{step}/model.safetensors") for step in (1, 2))
        changes.append(torch.cat([(after[key] - before[key]).flatten() for key in sorted(after)]))
    assert relative_error(*changes) < 1e-4
    assert history("out", "loss") == pytest.approx(history("apart", "loss"), rel=1e-4)


@pytest.mark.slow
def test_gemma_with_its_tower_joins_its_micro_batches_without_whole_logits(pass_shapes, monkeypatch):
    furnish()
    tiny_vision_model("gemma4", final_logit_softcapping=3.0).save_pretrained("base")
    flags = "--z_loss_coef=0", "--learning_rate=0.02"  # Its gradients are large, and so would be their rounding.
    train(*flags, *ONE_AT_A_TIME)
    pass_shapes.clear()
    monkeypatch.setattr(chunked_loss, "LEAST_CHUNK", 2048)
    monkeypatch.setattr(chunked_loss, "all_logits", None)
    train(*flags)
    assert [rows for rows, _ in pass_shapes] == [1, 1]
    assert_same_training()


@pytest.fixture
def pass_shapes(monkeypatch):
    shapes, step = [], Trainer.training_step

    def noted_step(trainer, model, inputs, *args):
        shapes.append(tuple(inputs["input_ids"].shape))
        return step(trainer, model, inputs, *args)

    monkeypatch.setattr(Trainer, "training_step", noted_step)
    return shapes


@pytest.mark.parametrize("name", slow_but(list(MODELS), "converted", "gpt_oss", "qwen3_5 with a tower"))
def test_an_update_is_one_pass_with_the_same_gradients(name, pass_shapes, capsys):
    furnish(name)
    train()
    assert "the 4 micro-batches of an update are joined without padding, up to 2,048 tokens" in capsys.readouterr().out
    assert [rows for rows, _ in pass_shapes] == [1, 1]
    train(*ONE_AT_A_TIME)
    assert [rows for rows, _ in pass_shapes[2:]] == [2] * 8
    assert_same_training()


def test_a_pass_that_runs_out_of_memory_is_taken_again_and_a_resumed_run_keeps_the_new_size(monkeypatch, caplog):
    furnish()
    train(*ONE_AT_A_TIME, "--attn_implementation", "eager")  # which keeps the padding too
    step = Trainer.training_step

    def fail_after_backward(trainer, model, inputs, *args):
        loss = step(trainer, model, inputs, *args)
        if inputs["input_ids"].numel() > 130:
            raise torch.OutOfMemoryError
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "training_step", fail_after_backward)
        train()
        assert "ran out of memory. The update is taken again" in caplog.text
        assert_same_training()
        interrupt(monkeypatch, "--output_dir", "killed", at_step=1)
    train("--output_dir", "killed")
    assert same_weights("killed", "out")


def train_both_ways(folder, *flags):
    os.chdir(folder)
    train("--max_pass_tokens", "150", *flags)
    train(*ONE_AT_A_TIME, *flags)


@pytest.mark.parametrize("flags", [(), pytest.param(("--expert_parallel_size", "2"), marks=pytest.mark.slow)], ids=str)
def test_two_ranks_with_uneven_tokens_learn_the_same(flags):
    furnish()
    run_ranks(2, train_both_ways, Path.cwd(), *flags)
    assert_same_training()


def test_a_limit_that_cannot_apply_is_refused():
    furnish("converted")
    with pytest.raises(SystemExit, match="max_pass_tokens=99 cannot apply.*capacity for each batch"):
        train("--capacity_factor", "1", "--max_pass_tokens", "99")


def test_passes_are_as_few_and_as_even_as_the_limit_allows():
    random = Random(0)
    for _ in range(200):
        lengths, limit = [random.randint(1, 30) for _ in range(6)], random.randint(0, 90)
        ways = [[0, *(at for at in range(1, 6) if cuts >> at - 1 & 1), 6] for cuts in range(32)]
        ways = [[lengths[start:stop] for start, stop in pairwise(way)] for way in ways]

        def cost(way):
            return len(way), max(map(sum, way))

        allowed = [way for way in ways if all(len(part) == 1 or sum(part) <= limit for part in way)]
        found = [lengths[part] for part in divide(lengths, limit)]
        assert found in allowed and cost(found) == min(map(cost, allowed))
