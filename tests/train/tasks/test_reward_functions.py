"""A reward that cannot score a run's completions is refused in one line, if possible before the model loads."""

from pathlib import Path

import pytest

from hf_moe.train.tasks import reward_functions
from hf_moe.train.tasks.reward_functions import find_reward
from tests.helpers import tiny_model
from tests.train.commands import IN_WORKSPACE
from tests.train.tasks import runs

pytestmark = IN_WORKSPACE


def needs_an_answer(completions, answer, **_):
    return [wanted == completion for completion, wanted in zip(completions, answer, strict=True)]


def takes_no_more(completions):
    return [0.0] * len(completions)


def returns_what_it_is_told(result, **_):
    return result


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (f"--reward_funcs={__name__}.needs_an_answer", "needs a column 'answer', which no row has"),
        (f"--reward_funcs={__name__}.takes_no_more", r"End its parameters with \*\*kwargs"),
        ("--reward_funcs=accuracy_reward", "needs the package math_verify"),
        ("--reward_model_name_or_path=teacher", r"teacher \(LlamaForCausalLM\) is not"),
        ("--reward_model_name_or_path=three", "with one label"),
        ("--reward_model_name_or_path=earlier", "is an adapter. Merge it"),
        ("--beta=-1", "beta"),
        ("--temperature=0", "temperature"),
    ],
)
def test_what_cannot_score_is_refused_before_the_model_loads(flag, message, monkeypatch):
    monkeypatch.setattr(reward_functions, "find_spec", lambda name: None)
    runs.write_rows("grpo.jsonl", [*runs.ROWS["grpo"], runs.ROWS["grpo"][0] | {"solution": "0"}])
    runs.save_adapter("earlier")
    tiny_model(head="classifier", num_labels=3).save_pretrained("three")
    Path("moe/model.safetensors").write_bytes(b"")
    with pytest.raises(SystemExit, match=message):
        runs.train("grpo", flag)


def test_a_column_that_a_whole_batch_lacks_is_none():
    assert find_reward(f"{__name__}.needs_an_answer")(completions=["2", None]) == [0.0, 1.0]


@pytest.mark.parametrize("result", [1.0, None, ["good"], [[1.0, 2.0]]])
def test_a_result_that_is_no_list_of_numbers_is_refused(result):
    with pytest.raises(ValueError, match="returns_what_it_is_told returned .* a number or None for each"):
        find_reward(f"{__name__}.returns_what_it_is_told")(completions=["2"], result=result)
