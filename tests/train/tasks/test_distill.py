"""`--task distill` trains what TRL's GKD does with `lmbda=0` on plain PEFT, a chunk of logits at a time."""

from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from hf_moe.data.packing import collate
from hf_moe.data.prepare import open_sources, prepare
from hf_moe.data.settings import DataSettings
from hf_moe.train.tasks import divergence
from tests.helpers import VOCABULARY, random_ids, tiny_model
from tests.stock_models import tiny_stock
from tests.train.commands import IN_WORKSPACE, history
from tests.train.tasks import runs
from tests.train.tasks.runs import adapter_in, error_of_change, train

pytestmark = [*IN_WORKSPACE, pytest.mark.filterwarnings("ignore:.*trl.experimental")]


def train_by_gkd(model, teacher, beta):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    settings = DataSettings("distill.jsonl", eval_dataset_name="distill-held-out.jsonl")
    rows = prepare(*open_sources(settings), runs.tokenizer(), settings, 256).train
    usual = runs.SETTINGS | {"save_strategy": "no", "report_to": "none", "bf16": False, "learning_rate": 1}
    arguments = GKDConfig("trl", **usual, lmbda=0, beta=beta)
    data = {"train_dataset": Dataset.from_list(list(rows)), "data_collator": collate}
    with mock.patch("trl.trainer.base_trainer.send_telemetry"):
        trainer = GKDTrainer(model, teacher, arguments, processing_class=runs.tokenizer(), **data)
    trainer.train()
    return trainer.model


@pytest.mark.parametrize(
    ("format", "beta"),
    [(None, 0.3), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("nf4", 0), (None, 1)])],
)
def test_three_updates_are_gkds(format, beta, monkeypatch):
    monkeypatch.setattr(divergence, "LOGITS_IN_A_CHUNK", 3 * VOCABULARY)
    runs.save_adapter("earlier", format)
    train("distill", model_name_or_path="earlier", beta=beta, learning_rate=1)
    expected = train_by_gkd(runs.from_adapter("earlier", format), AutoModelForCausalLM.from_pretrained("teacher"), beta)
    assert error_of_change(adapter_in("out"), expected, adapter_in("earlier")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["dense", "quantized", "adapter"])
def test_a_student_that_equals_its_teacher_has_no_divergence_also_on_packed_rows(teacher):
    runs.save_adapter("earlier", "nf4")
    runs.tokenizer().save_pretrained("teacher")
    flags = {
        "dense": ["--model_name_or_path=teacher"],
        "quantized": [
            "--use_peft",
            "--expert_quantization=nf4",
            "--teacher_model_name_or_path=moe",
            "--teacher_expert_quantization=nf4",
        ],
        "adapter": ["--model_name_or_path=earlier", "--teacher_model_name_or_path=earlier"],
    }
    train("distill", *flags[teacher], "--packing", max_steps=1)
    assert history("out", "eval_loss")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "student"),
    [("qwen3_moe", {"use_peft": True}), ("gpt_oss", {"load_balancing_coef": 0.5}), ("qwen3_next", {"packing": True})],
)
def test_joined_micro_batches_learn_the_same_from_an_moe(family, student, capsys):
    hybrid = {"layer_types": ["linear_attention", "full_attention"]} if family == "qwen3_next" else {}
    tiny_stock(family, seed=1, **hybrid).save_pretrained("teacher")
    settings = student | {"learning_rate": 1, "row_length": 100}
    train("distill", **settings, max_pass_tokens=0, output_dir="apart")
    train("distill", **settings)
    assert capsys.readouterr().out.count("micro-batches of an update are joined") == 1
    for key in ("loss", "grad_norm", "eval_loss"):
        assert history("out", key) == pytest.approx(history("apart", key), rel=1e-4)


@pytest.mark.parametrize(
    "build",
    [lambda: tiny_stock("granitemoe", logits_scaling=6.0), lambda: tiny_model("gemma2", final_logit_softcapping=0.5)],
)
def test_the_head_gives_the_models_own_logits_and_another_is_refused(build):
    model, inputs = build(), {"input_ids": random_ids()}
    head = divergence.Head.of(model)
    torch.testing.assert_close(head.logits(divergence.hidden_states(model, head, inputs, True)), model(**inputs).logits)
    with pytest.raises(ValueError, match="changes its logits after its head"):
        divergence.hidden_states(model, head._replace(factor=1, cap=None), inputs, True)


def test_no_more_than_a_chunk_of_logits_is_made_or_kept(monkeypatch):
    monkeypatch.setattr(divergence, "LOGITS_IN_A_CHUNK", 4 * VOCABULARY)
    head, made, kept = divergence.Head.of(tiny_model()), [], []
    head.layer.register_forward_hook(lambda _, __, logits: made.append(len(logits)))
    hidden, taught = torch.randn(2, 10, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        total = divergence.summed_divergence(head, hidden, head, taught.detach(), 0.5, VOCABULARY)
    total.backward()
    assert max(made) == 4 and kept and not any(VOCABULARY in shape for shape in kept)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--teacher_model_name_or_path=null"], "needs a teacher"),
        (["--teacher_model_name_or_path=wide"], "predicts 300 tokens, and the student 258"),
        (["--teacher_expert_quantization=nf4"], "teacher is dense"),
        (["--beta=2"], "must be from 0"),
        (["--output_dir=teacher", "--overwrite"], "teacher"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused(flags, message):
    tiny_model(vocab_size=300).save_pretrained("wide")
    with pytest.raises(SystemExit, match=message):
        train("distill", *flags)
