"""The recipe keys about data."""

from dataclasses import MISSING, dataclass, field
from typing import Any

from hf_moe.config import check_integer


def setting(meaning: str, default: Any = None) -> Any:
    """A recipe key, with its `meaning` for --help and its `default`."""
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class DataSettings:
    """data"""

    dataset_name: str = setting("a file, a folder or a Hub id", MISSING)
    dataset_config: str | None = setting("which part of a Hub data set")
    dataset_train_split: str = setting("the split to train on", "train")
    dataset_test_split: str | None = setting("the split to evaluate on; by default validation, else test")
    eval_dataset_name: str | None = setting("other data to evaluate on")
    dataset_text_field: str | None = setting("the column of text or of chat messages")
    dataset_prompt_field: str | None = setting("the column of prompts")
    dataset_completion_field: str | None = setting("the column of completions")
    dataset_encoding: str | None = setting("of files that are not Unicode, such as cp1252")
    dataset_streaming: bool = setting("read while training, and store nothing; needs max_steps", False)
    max_length: int | None = setting("tokens in a row; by default 1024, or the model's limit if that is less")
    packing: bool | None = setting("let examples share a row; by default only plain text does")
    max_eval_samples: int = setting("the most rows to evaluate on", 256)

    def __post_init__(self) -> None:
        check_integer("max_eval_samples", self.max_eval_samples, 1)
        if self.max_length is not None:
            check_integer("max_length", self.max_length, 2)
        if self.dataset_text_field and (self.dataset_prompt_field or self.dataset_completion_field):
            raise ValueError("set dataset_text_field, or dataset_prompt_field and dataset_completion_field; not both.")
        try:
            "a".encode(self.dataset_encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown dataset_encoding {self.dataset_encoding!r}. Try cp1252 or shift_jis.") from None
