"""What models do between their head and their loss goes into the loss's kernel, and anything else goes around it."""

import copy

import pytest
import torch
from torch.nn import functional

from hf_moe.kernels.loss import Scoring
from hf_moe.prepare.losses import chunked_loss, steps
from hf_moe.prepare.losses.head import use_lazy_logits
from tests.kernels.cases import assert_near

CLASSES = 1001
CASES = {
    "plain": (lambda logits: logits, Scoring()),
    "granite": (lambda logits: logits / 8, Scoring(1 / 8)),
    "cohere": (lambda logits: logits * 2, Scoring(2.0)),
    "gemma": (lambda logits: torch.tanh(logits / 4) * 4, Scoring(1 / 4, 4.0)),
    "capped and then scaled": (lambda logits: torch.tanh(logits / 4) * 4 / 2, Scoring(1 / 4, 2.0)),
    "capped twice": (lambda logits: logits.tanh().tanh(), None),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "LEAST_CHUNK", 16 * CLASSES)


def head_and_batch(device):
    target = torch.randint(CLASSES, (96,), device=device)
    target[::5] = -100
    return torch.nn.Linear(16, CLASSES, device=device), 5 * torch.randn(96, 16, device=device), target


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_torchs_after_any_steps(device, name, monkeypatch):
    (score, scoring), (stock, x, target), seen = CASES[name], head_and_batch(device), []
    use_lazy_logits(ours := copy.deepcopy(stock), False)
    cross_entropy = chunked_loss.cross_entropy
    monkeypatch.setattr(chunked_loss, "cross_entropy", lambda *given: seen.append(given[1]) or cross_entropy(*given))

    def step(head):
        (loss := functional.cross_entropy(score(head(x)), target)).backward()
        return {"loss": loss.detach(), "weight": head.weight.grad, "bias": head.bias.grad}

    assert_near(step(ours), step(stock), 1e-5)
    assert [steps.as_scoring(found, torch.float32) for found in seen] == [scoring]


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_outside_the_vocabulary_is_refused(device, label):
    head, x, target = head_and_batch(device)
    use_lazy_logits(head, False)
    target[3] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        functional.cross_entropy(head(x), target)
