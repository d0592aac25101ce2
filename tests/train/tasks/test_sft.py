"""`--task sft` trains what TRL's own trainer does on plain PEFT."""

import pytest

from tests.helpers import slow_but
from tests.train.commands import IN_WORKSPACE
from tests.train.tasks import runs
from tests.train.tasks.runs import adapter_in, error_of_change, train, train_by_trl

pytestmark = IN_WORKSPACE


@pytest.mark.parametrize("format", slow_but([None, "nf4"], "nf4"))
def test_three_updates_are_trls(format):
    rows = [{"prompt": f"{n} and {n} make", "completion": f" {2 * n}" + "!" * n} for n in range(12)]
    runs.write_rows("sft.jsonl", rows)
    runs.write_rows("sft-held-out.jsonl", rows[:2])
    runs.save_adapter("earlier", format)
    train("sft", model_name_or_path="earlier")
    expected = train_by_trl("sft", runs.from_adapter("earlier", format), rows=rows)
    assert error_of_change(adapter_in("out"), expected, adapter_in("earlier")) < 1e-4
