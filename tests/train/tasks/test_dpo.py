"""`--task dpo` trains what TRL's own trainer does on plain PEFT, and reads each usual form of preference data."""

import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from hf_moe.data.formats.preferences import Preferences
from hf_moe.data.prepare import open_sources, prepare
from hf_moe.data.settings import DataSettings
from tests.helpers import slow_but
from tests.train.commands import IN_WORKSPACE, history
from tests.train.tasks import runs
from tests.train.tasks.runs import adapter_in, error_of_change, said, train, train_by_trl

pytestmark = IN_WORKSPACE


@pytest.mark.parametrize("format", slow_but([None, "nf4"], "nf4"))
def test_from_an_adapter_three_updates_are_trls(format):
    runs.save_adapter("earlier", format)
    train("dpo", model_name_or_path="earlier")
    expected = train_by_trl("dpo", runs.from_adapter("earlier", format))
    assert error_of_change(adapter_in("out"), expected, adapter_in("earlier")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "nf4"])
def test_with_a_new_adapter_three_updates_are_trls(format):
    flags = ["--use_peft", *([f"--expert_quantization={format}"] if format else [])]
    train("dpo", *flags, learning_rate=0, max_steps=1, output_dir="untrained")
    train("dpo", *flags)
    assert LoraConfig.from_pretrained("out").target_parameters
    expected = train_by_trl("dpo", runs.from_adapter("untrained", format))
    assert error_of_change(adapter_in("out"), expected, adapter_in("untrained")) < 1e-4


@pytest.mark.slow
def test_in_full_and_on_cut_texts_with_two_losses_three_updates_are_trls():
    rows = [
        {"chosen": f"{n} and {n} make {2 * n}, of course.", "rejected": f"{n} and {n} make no sense."}
        for n in range(12)
    ]
    runs.write_rows("dpo.jsonl", rows)
    runs.write_rows("dpo-held-out.jsonl", rows[:2])
    train("dpo", "--loss_type", "ipo", "sft", "--loss_weights", "1", "0.5", max_length=24, load_balancing_coef=0)
    settings = {"loss_type": ["ipo", "sft"], "loss_weights": [1, 0.5], "max_length": 24}
    expected = train_by_trl("dpo", runs.plain_model(), settings, rows, ref_model=runs.plain_model()).state_dict()
    actual = AutoModelForCausalLM.from_pretrained("out").state_dict()
    assert error_of_change(actual, expected, runs.plain_model().state_dict()) < 1e-4


@pytest.mark.slow
def test_joined_micro_batches_learn_the_same_in_fewer_passes_also_after_running_out_of_memory(monkeypatch):
    runs.save_adapter("earlier")
    runs.write_rows("dpo.jsonl", runs.ROWS["dpo"][:11])  # so the last micro-batch is smaller
    rows, most_rows, compute_loss = [], 100, trl.DPOTrainer.compute_loss

    def counted(trainer, model, inputs, **options):
        if len(inputs["input_ids"]) > most_rows:
            raise torch.OutOfMemoryError
        rows.extend([len(inputs["input_ids"])] * model.training)
        return compute_loss(trainer, model, inputs, **options)

    def passes(folder, *flags):
        rows.clear()
        train(
            "dpo", *flags, model_name_or_path="earlier", output_dir=folder, gradient_accumulation_steps=3, max_steps=2
        )
        return rows.copy()

    monkeypatch.setattr(trl.DPOTrainer, "compute_loss", counted)
    assert passes("apart", "--max_pass_tokens=0") == [4, 4, 4, 4, 4, 2]
    assert passes("joined") == [12, 8, 2]
    assert passes("sorted", "--loss_type=aot") == [4, 4, 4, 4, 4, 2]
    most_rows = 8
    assert max(passes("retried")) <= 8
    for folder in ("joined", "retried"):
        assert error_of_change(adapter_in(folder), adapter_in("apart"), adapter_in("earlier")) < 1e-4
        assert history(folder, "loss") == pytest.approx(history("apart", "loss"), rel=1e-4)


def shown(*rows, **settings):
    runs.write_rows("rows.jsonl", rows)
    settings = DataSettings("rows.jsonl", eval_dataset_name="dpo-held-out.jsonl", **settings)
    sources = open_sources(settings, Preferences())
    return prepare(*sources, runs.tokenizer(), settings, settings.max_length or 64, format=Preferences()).examples()


ASKED, YES, NO = said("user", "Ice?"), said("assistant", "Yes"), said("assistant", "No")
AS_CHAT = "[chosen]\nuser: Ice?<eos>\nassistant: ⟦Yes<eos>\n⟧\n[rejected]\nuser: Ice?<eos>\nassistant: ⟦No<eos>\n⟧"
AS_TEXT = "[chosen]\nIce is⟦ cold<eos>⟧\n[rejected]\nIce is⟦ hot<eos>⟧"
PAIR = {"prompt": ASKED, "chosen": YES, "rejected": NO}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (PAIR, AS_CHAT),
        ({"chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
        ({"prompt": "Ice?", "chosen": ASKED + YES, "rejected": ASKED + NO}, AS_CHAT),
        ({"system": "", "Question": "Ice?", "chosen": "Yes", "rejected": "No"}, AS_CHAT),
        ({"prompt": "Ice is", "chosen": " cold", "rejected": " hot"}, AS_TEXT),
        ({"chosen": "Ice is cold", "rejected": "Ice is hot"}, AS_TEXT),
    ],
)
def test_each_form_of_a_pair_is_read(row, expected):
    assert shown(row) == [expected]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rejected": "No"}, "text, and the other messages"),
        ({"prompt": None}, "do not follow one prompt"),
        ({"image": "ice.png"}, "the row has a picture"),
        ({"rejected": said("assistant", "No" * 40)}, "longer than the model's 64 positions"),
    ],
)
def test_a_bad_pair_is_refused_by_its_line(changes, message):
    with pytest.raises(ValueError, match=f"rows.jsonl, line 2: .*{message}"):
        shown(PAIR, PAIR | changes)


def test_pairs_that_teach_nothing_are_counted(caplog):
    idle = [{"rejected": YES}, {"rejected": []}, {"prompt": said("user", "Ice?" * 20)}]
    assert shown(PAIR, *(PAIR | changes for changes in idle), max_length=60) == [AS_CHAT]
    assert all(words in caplog.text for words in ("same answer twice", "lack one of", "as the prompt fills"))
