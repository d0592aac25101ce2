"""`LoadBalancingCallback` logs the routers' figures, and warns of collapsed routing and of skipped steps."""

import math
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer

from hf_moe import LoadBalancingCallback, find_moe
from hf_moe.prepare.callbacks.load_balancing import highest_possible_load
from tests.helpers import perturb, text_rows, tiny_model, tiny_moe, tiny_trainer

KEYS = {
    "load_balancing_loss",
    "router_z_loss",
    "lm_loss",
    "max_expert_load",
    "dead_experts",
    "dropped_tokens",
    "router_entropy",
}


def logs_of(model, folder, rows=None, **options):
    trainer = tiny_trainer(model, rows or text_rows(16), folder, callbacks=[LoadBalancingCallback()], **options)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def collapsed(**fields):
    """Every token picks experts 0 and 1, with probabilities 1/2 and 1/4."""
    model = tiny_moe(router_bias=True, **fields)
    for layer in model.moe_layers().values():
        layer.router.weight.data.zero_()
        layer.router.bias.data.copy_(torch.tensor([4.0, 2, 1, 1]).log())
    return model


@pytest.mark.parametrize("balance", ["loss", "bias"])
def test_figures_match_values_worked_by_hand(balance, tmp_path):
    model = collapsed(capacity_factor=1.0, balance=balance)
    with pytest.warns(UserWarning, match="collapsed at step 1: in layer 0, 2 of the 4 experts get 100%"):
        (log,) = logs_of(model, tmp_path, gradient_accumulation_steps=2)

    balance_loss, z_loss = 4 * (1 / 2 * 1 / 2 + 1 / 2 * 1 / 4), math.log(8) ** 2
    expected = {
        "load_balancing_loss": balance_loss,
        "router_z_loss": z_loss,
        "lm_loss": log["loss"] - 0.01 * balance_loss * (balance == "loss") - 0.001 * z_loss,
        "max_expert_load": 2.0,
        "dead_experts": 4,
        "dropped_tokens": 0.5,
        "router_entropy": 1.75 * math.log(2),
    }
    assert {key: log[key] for key in KEYS} == pytest.approx(expected, rel=1e-5)
    assert model.expert_load == [[96, 96, 0, 0]] * 2


def test_keys_reach_the_console_the_history_and_tensorboard(tmp_path, capsys, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    logs = logs_of(tiny_moe(), tmp_path, max_steps=2, report_to="tensorboard")

    board, console = events.EventAccumulator(str(tmp_path / "board")).Reload(), capsys.readouterr().out
    for key in KEYS:
        assert console.count(key) == 2
        assert [event.value for event in board.Scalars(f"train/{key}")] == pytest.approx([log[key] for log in logs])


def test_figures_are_means_over_the_window_and_leave_evaluation_out(tmp_path):
    options = {"max_steps": 4, "learning_rate": 0.1}
    single = logs_of(perturb(tiny_moe()), tmp_path, **options)
    trainer = tiny_trainer(
        perturb(tiny_moe()), text_rows(16), tmp_path, callbacks=[LoadBalancingCallback()], logging_steps=4, **options
    )
    trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = text_rows(seed=1), "steps", 1
    trainer.train()

    history = trainer.state.log_history
    assert sum("eval_loss" in entry for entry in history) == 4
    (window,) = [entry for entry in history if KEYS & entry.keys()]
    for key in "load_balancing_loss", "router_z_loss", "router_entropy", "lm_loss":
        assert window[key] == pytest.approx(sum(log[key] for log in single) / 4, rel=1e-5)
    assert trainer.model.log_history is history


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing_factor": 1e-7},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
)
def test_figures_do_not_depend_on_how_the_step_is_made(options, tmp_path):
    (expected,), (actual,) = (logs_of(perturb(tiny_moe()), tmp_path, **o) for o in ({}, options))
    assert {key: actual[key] for key in KEYS} == pytest.approx({key: expected[key] for key in KEYS}, rel=1e-5)


def test_warning_comes_once_and_not_for_a_healthy_router(tmp_path):
    for model, count in (collapsed(), 1), (tiny_moe(), 0), (collapsed(top_k=4), 0):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            logs_of(model, tmp_path, max_steps=3, learning_rate=1e-4)
        assert sum("collapsed" in str(warning.message) for warning in caught) == count


@pytest.mark.parametrize("frozen", [False, True])
def test_the_advice_on_a_collapse_fits_whether_the_routers_train(frozen, tmp_path):
    model = collapsed()
    for site in find_moe(model):
        site.router.requires_grad_(not frozen)
    with pytest.warns(UserWarning, match="collapsed") as caught:
        (log,) = logs_of(model, tmp_path)
    advice = str(caught.pop(UserWarning).message)
    assert ("routers are frozen" in advice, "learning rate" in advice) == (frozen, not frozen)
    assert log["max_expert_load"] == highest_possible_load(find_moe(model))


def test_host_does_not_wait_between_logs(tmp_path, device):
    class Watched(LoadBalancingCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            torch.cuda.set_sync_debug_mode("error") if device == "cuda" else None
            try:
                with Recorder():
                    super().on_pre_optimizer_step(*args, **kwargs)
            finally:
                torch.cuda.set_sync_debug_mode("default") if device == "cuda" else None

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.__name__.split(".")[0])
            return function(*args, **kwargs or {})

    operations = set()
    tiny_trainer(tiny_moe(capacity_factor=1.0).to(device), text_rows(), tmp_path, callbacks=[Watched()]).train()
    assert "stack" in operations and not operations & {"_local_scalar_dense", "nonzero"}


def test_dense_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="LoadBalancingCallback needs a mixture of experts, and LlamaForCausalLM"):
        logs_of(tiny_model(), tmp_path)


def test_warns_when_fp16_skips_step_after_step(tmp_path):
    class Overflows(Trainer):
        def train(self):
            self.accelerator.scaler, self.accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=1e38), False
            return super().train()

        def compute_loss(self, *args, **kwargs):
            return 1e10 * super().compute_loss(*args, **kwargs)

    trainer = tiny_trainer(
        tiny_moe(), text_rows(), tmp_path, trainer=Overflows, callbacks=[LoadBalancingCallback()], max_steps=11
    )
    with pytest.warns(UserWarning, match="The last 10 steps, up to step 10, trained nothing"):
        trainer.train()
