"""`--task reward` trains what TRL's own trainer does on plain PEFT, and its export can reward GRPO."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from hf_moe import prepare_moe
from hf_moe.cli import main
from hf_moe.storage.loading import load_weights, read_config
from hf_moe.train.model.scoring import SCORER, scoring_config
from tests.helpers import random_ids, slow_but, tiny_model
from tests.stock_models import served_types, tiny_stock
from tests.train.commands import IN_WORKSPACE, history
from tests.train.tasks import runs
from tests.train.tasks.runs import adapter_in, error_of_change, train, train_by_trl

pytestmark = IN_WORKSPACE


@pytest.mark.parametrize("format", slow_but([None, "nf4"], None))
def test_from_a_language_models_adapter_three_updates_are_trls(format):
    runs.save_adapter("earlier", format)
    train("reward", model_name_or_path="earlier", learning_rate=0, max_steps=1, output_dir="untrained")
    start = adapter_in("untrained")
    assert start.keys() - adapter_in("earlier").keys() == {"base_model.model.score.weight"}
    assert all(torch.equal(start[key], weight) for key, weight in adapter_in("earlier").items())
    train("reward", model_name_or_path="earlier")
    plain = AutoModelForSequenceClassification.from_pretrained("moe", num_labels=1, experts_implementation="eager")
    plain.model.load_state_dict(runs.plain_model(format).model.state_dict())
    expected = train_by_trl("reward", PeftModel.from_pretrained(plain, "untrained", is_trainable=True))
    assert error_of_change(adapter_in("out"), expected, start) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])  # Transformers has no classifier for the second.
def test_it_learns_to_rank_and_its_export_rewards_grpo(family):
    runs.furnish(family)
    train("reward", "--use_peft", output_dir="judge", optim="adamw_torch", learning_rate=1e-2)
    losses = history("judge", "eval_loss")
    assert losses[3] < losses[0] and history("judge", "eval_accuracy")[3] == 1
    main(["export", "judge", "exported"])
    assert ("import hf_moe" in Path("exported/README.md").read_text()) == (family == "granitemoe")
    train("grpo", reward_funcs="null", reward_model_name_or_path="exported", max_steps=1)
    assert history("out", "rewards/exported/std")[1] > 0


@pytest.mark.parametrize("family", slow_but(served_types(), "granitemoe"))
def test_every_stock_moe_has_a_classifier_on_its_own_backbone(family):
    language_model, ids = tiny_stock(family), random_ids()
    language_model.save_pretrained("stock")
    config = scoring_config("stock", read_config("stock"))
    classifier = prepare_moe(load_weights("stock", config, SCORER, num_labels=1))
    with torch.no_grad():
        expected = classifier.score(language_model.base_model(ids, use_cache=False).last_hidden_state[:, -1])
        torch.testing.assert_close(classifier(ids, use_cache=False).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_model_without_a_classifier_and_a_margin_are_refused():
    runs.write_rows("margins.jsonl", [row | {"margin": 1} for row in runs.ROWS["reward"]])
    with pytest.raises(SystemExit, match="line 1: the column 'margin'"):
        train("reward", dataset_name="margins.jsonl")
    tiny_model("cohere").save_pretrained("moe")
    with pytest.raises(SystemExit, match="has none for moe .cohere."):
        train("reward")
