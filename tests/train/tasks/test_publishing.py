"""The result of every task has a card that says what it learned, and can be exported and pushed."""

import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_moe import load_moe
from hf_moe.cli import main
from tests.helpers import random_ids, slow_but, tiny_model
from tests.stand_in_hub import stand_in_hub
from tests.train.commands import IN_WORKSPACE, contents, history
from tests.train.tasks.runs import tokenizer, train

pytestmark = IN_WORKSPACE

# For each task: what its card says of the training, and the key and the name of the figure that it is judged by.
CARDS = {
    "sft": ("fine-tuned", "eval_loss", "loss"),
    "dpo": ("fine-tuned by DPO", "eval_rewards/accuracies", "preference accuracy"),
    "kto": ("fine-tuned by KTO", "eval_loss", "KTO loss"),
    "grpo": ("fine-tuned by reinforcement learning", "eval_reward", "reward"),
    "distill": ("fine-tuned by distillation", "eval_loss", "divergence from the teacher"),
    "reward": ("fine-tuned as a reward model", "eval_accuracy", "preference accuracy"),
}
STARTS = {
    "adapter": {"model_name_or_path": "acme/moe", "use_peft": True, "expert_quantization": "nf4"},
    "full": {"model_name_or_path": "acme/moe"},
    "dense": {"model_name_or_path": "dense", "num_experts": 4},
}


@pytest.fixture
def hub(workspace):
    """A Hub that holds the workspace's model as acme/moe."""
    with stand_in_hub(workspace / "home") as hub:
        hub.commit("acme/moe", {path.name: content for path, content in contents("moe").items()})
        yield hub


def model_of_snippet(card):
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], namespace := {})
    return namespace["model"]


@pytest.mark.parametrize("begins", slow_but(list(STARTS), "adapter"))
@pytest.mark.parametrize("task", slow_but(list(CARDS), "reward"))
def test_the_result_and_its_export_reach_the_hub_as_trained_with_a_true_card(task, begins, hub, capsys):
    tiny_model().save_pretrained("dense")
    tokenizer().save_pretrained("dense")
    train(task, "--push_to_hub", **STARTS[begins], hub_model_id="me/result", max_steps=2)
    assert " before, " in capsys.readouterr().out and not list(Path("out").rglob("ref"))
    repos = ["me/result"]
    if begins != "full":  # which leaves a stock model
        main(["export", "out", "merged"])
        main(["push", "merged", "me/merged"])
        repos.append("me/merged")
        auto = AutoModelForSequenceClassification if task == "reward" else AutoModelForCausalLM
        _, loading = auto.from_pretrained("merged", output_loading_info=True)
        assert not loading["unexpected_keys"] and not loading["missing_keys"]

    method, key, name = CARDS[task]
    for repo in repos:
        card = ModelCard(hub.files(repo)["README.md"].decode())
        assert f"{method} for 2 steps" in card.text and ("perplexity" in card.text) == (task == "sft")
        assert all(f"| Held-out {name} | {step} | {history('out', key)[step]:.3f} |" in card.text for step in (0, 2))
        with torch.no_grad():
            pushed, trained = (model(random_ids()).logits for model in (model_of_snippet(card), load_moe("out")))
        torch.testing.assert_close(pushed, trained, atol=1e-4, rtol=1e-4)
    (result,) = ModelCard.load("out/README.md").data.eval_results
    assert (result.metric_name, result.metric_value) == (f"Held-out {name}", round(history("out", key)[2], 4))
