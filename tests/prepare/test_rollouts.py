"""GRPO's micro-batches share passes, and learn and log what they would one at a time."""

import copy

import pytest
import torch
import trl

from hf_moe import prepare_moe
from hf_moe.prepare import rollouts
from hf_moe.prepare.compiling import blocks
from tests.helpers import relative_error, slow_but
from tests.prepare.replay.test_grpo import KEY, Replaying, adapted, logged, trainer_for

SETTINGS = {"gradient_accumulation_steps": 4, "steps_per_generation": 4, "router_aux_loss_coef": 0.5}
# These tokens end a completion, so the micro-batches differ in their widths and their numbers of tokens.
ENDS = list(range(0, 256, 6))


def train(model, folder, kind=trl.GRPOTrainer, limit=None, **settings):
    """Return how the weights moved, the trainer, and the number of rows in each pass with gradients."""
    weights, rows = [weight for weight in model.parameters() if weight.requires_grad], []
    before = torch.cat([weight.detach().flatten() for weight in weights])
    trainer = trainer_for(model, folder, kind, **SETTINGS | settings)
    trainer.eos_token_ids = ENDS
    model.register_forward_pre_hook(
        lambda _, __, inputs: rows.append(len(inputs["input_ids"])) if torch.is_grad_enabled() else None,
        with_kwargs=True,
    )
    if limit is not None:
        trainer.most_pass_tokens, trainer.compute_loss = limit, rollouts.JoinedLoss(trainer, is_own_limit=True)
    trainer.train()
    return torch.cat([weight.detach().flatten() for weight in weights]) - before, trainer, rows


def assert_same_training(ours, theirs):
    assert relative_error(ours[0], theirs[0]) < 1e-4
    for key in ("loss", "entropy", "kl", "aux_loss", "grad_norm"):
        assert logged(ours[1], key) == pytest.approx(logged(theirs[1], key), rel=1e-3, abs=1e-6), key
    shortest, longest = (logged(ours[1], f"completions/{end}_length") for end in ("min", "max"))
    assert len(shortest) == 2 and shortest[0] < longest[0]


CASES = {
    "bnpo": ({"loss_type": "bnpo", "top_entropy_quantile": 0.5}, [8, 8]),
    "dapo": ({}, [8, 8]),
    "grpo": ({"loss_type": "grpo", "importance_sampling_level": "sequence"}, [8, 8]),
    "two generations an update": ({"steps_per_generation": 2}, [4] * 4),
}


@pytest.mark.parametrize("case", slow_but(list(CASES), "bnpo"))
def test_joined_passes_train_as_trl_does_on_plain_peft(case, tmp_path):
    (settings, rows), stock = CASES[case], adapted()
    ours = train(prepare_moe(copy.deepcopy(stock)), tmp_path, Replaying, limit=4096, **settings)
    assert_same_training(ours, train(stock, tmp_path, **settings))
    assert ours[2] == rows and len(logged(ours[1], KEY)) == 2


@pytest.mark.slow
def test_each_micro_batch_keeps_its_own_router_losses(tmp_path):
    models = [prepare_moe(adapted(), load_balancing_coef=0.5, z_loss_coef=0.5) for _ in range(2)]
    joined = train(models[0], tmp_path, limit=4096, router_aux_loss_coef=0.0)
    assert_same_training(joined, train(models[1], tmp_path, router_aux_loss_coef=0.0))
    assert joined[2] == [8, 8]


@pytest.mark.slow
def test_a_pass_that_runs_out_of_memory_is_taken_again_in_parts(tmp_path, caplog):
    model, state = prepare_moe(adapted()), {"has_failed": False}

    def fail_once(gradient):
        if not state["has_failed"]:
            state["has_failed"] = True
            raise torch.OutOfMemoryError

    next(weight for weight in model.parameters() if weight.requires_grad).register_hook(fail_once)
    ours = train(model, tmp_path, limit=4096)
    assert_same_training(ours, train(adapted(), tmp_path))
    assert ours[2][0] == 8 and sum(ours[2][1:]) == 16 and max(ours[2][1:]) < 8 and "ran out of memory" in caplog.text


class WithOwnLoss(trl.GRPOTrainer):
    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "compiled", "rows"), [(trl.GRPOTrainer, True, 8), (trl.GRPOTrainer, False, 2), (WithOwnLoss, True, 2)]
)
def test_a_users_trainer_joins_if_it_is_trls_own_and_the_model_is_compiled(kind, compiled, rows, tmp_path, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(blocks, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    monkeypatch.setattr(rollouts.trainer, "SERVED_DEVICES", ("cpu",))
    monkeypatch.setattr(rollouts.trainer, "free_bytes", lambda _: 2**30)
    ours = train(prepare_moe(adapted(), compile=compiled), tmp_path, kind, beta=0.0)
    assert_same_training(ours, train(adapted(), tmp_path, beta=0.0))
    assert set(ours[2]) == {rows}
