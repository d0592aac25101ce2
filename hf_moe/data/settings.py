"""The recipe keys about data, and the lengths that follow from them."""

import sys
from typing import Annotated, Any

from pydantic import Field

from hf_moe.validation import Count, settings_class

USUAL_ROW_LENGTH = 1024
Length = Annotated[int, Field(ge=2), "an integer of at least 2"]


@settings_class
class DataSettings:
    """Data.

    Attributes:
        dataset_name: The data to train on: a file, a folder or a Hub id.
        dataset_config: Which part of a Hub data set.
        dataset_train_split: The split to train on.
        dataset_test_split: The split to evaluate on; by default validation, else test.
        eval_dataset_name: Other data to evaluate on.
        dataset_text_field: The column of text or of chat messages.
        dataset_prompt_field: The column of prompts.
        dataset_completion_field: The column of completions.
        dataset_image_field: The column of pictures; by default images or image.
        dataset_fetch_images: Download the pictures that the data names by URL.
        dataset_encoding: The encoding of files that are not Unicode, such as cp1252.
        dataset_streaming: Read while training, and store nothing. Needs max_steps.
        max_length: Cut each chat or completion after this many tokens. By default none is cut.
        row_length: The tokens in a row of plain text or of packed examples; by default max_length, else 1024.
        max_image_pixels: Scale a picture down to this many pixels before the model's processor gets it.
        packing: Let examples share a row. By default only plain text does.
        max_eval_samples: The most rows to evaluate on.
    """

    dataset_name: str
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str | None = None
    eval_dataset_name: str | None = None
    dataset_text_field: str | None = None
    dataset_prompt_field: str | None = None
    dataset_completion_field: str | None = None
    dataset_image_field: str | None = None
    dataset_fetch_images: bool = False
    dataset_encoding: str | None = None
    dataset_streaming: bool = False
    max_length: Length | None = None
    row_length: Length | None = None
    max_image_pixels: Count | None = None
    packing: bool | None = None
    max_eval_samples: Count = 256

    def __post_init__(self) -> None:
        if self.dataset_text_field and (self.dataset_prompt_field or self.dataset_completion_field):
            raise ValueError("set dataset_text_field, or dataset_prompt_field and dataset_completion_field; not both.")
        if self.max_length and self.row_length and self.row_length > self.max_length:
            raise ValueError(f"row_length={self.row_length} is more than max_length={self.max_length}. Remove one.")
        try:
            "a".encode(self.dataset_encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown dataset_encoding {self.dataset_encoding!r}. Try cp1252 or shift_jis.") from None


def longest_example(settings: DataSettings, config: Any) -> int:
    """Return the most tokens that an example may have: `max_length`, or else what the model with `config` can hold."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    for key in ("max_length", "row_length"):
        if (length := getattr(settings, key) or 0) > positions:
            raise ValueError(f"{key}={length} is more than the model's {positions} positions. Lower it.")
    return settings.max_length or positions


def row_length(settings: DataSettings, longest: int) -> int:
    """Return the length to which rows of plain text or packed examples are filled. None is over `longest` tokens."""
    return min(settings.row_length or settings.max_length or USUAL_ROW_LENGTH, longest)
