import numpy as np
import pytest

from hf_moe.reports.figures import held_out_losses, short_count, specialisation


def test_specialisation_worked_by_hand():
    alike, apart, between = [[1, 3], [10, 30]], [[5, 0], [0, 9]], [[1, 3], [3, 1]]
    counts = np.array([alike, apart, between]).transpose(1, 0, 2)
    assert specialisation(counts).tolist() == [0, 1, 0.5]
    assert specialisation(counts[:1]).tolist() == [0, 0, 0]


def test_each_evaluation_set_has_a_curve_and_other_losses_have_none():
    history = [
        {"step": 0, "eval_code_loss": 3.0, "eval_code_router_z_loss": 9.0, "eval_code_runtime": 1.0},
        {"step": 5, "eval_code_loss": 2.0, "eval_code_runtime": 1.0},
        {"step": 5, "eval_loss": 4.0, "eval_runtime": 1.0},
        {"step": 5, "train_loss": 7.0, "train_runtime": 1.0},
    ]
    assert held_out_losses(history) == {"held-out code": {0: 3.0, 5: 2.0}, "held-out": {5: 4.0}}


@pytest.mark.parametrize(("count", "text"), [(12, "12"), (999_999, "1M"), (134_515_008, "135M"), (2.6e9, "2.6B")])
def test_short_counts(count, text):
    assert short_count(count) == text
