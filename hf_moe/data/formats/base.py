"""`RowFormat` is all that differs between the tasks' data. The files, the cache and the held-out share are the same."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import datasets
from transformers import PreTrainedTokenizerBase

from hf_moe.data.chats.template import ChatTemplate
from hf_moe.data.columns import Columns
from hf_moe.data.packing import COLUMNS, Row, pack
from hf_moe.data.pictures.vision import Vision
from hf_moe.data.records import Record
from hf_moe.data.settings import DataSettings, row_length
from hf_moe.data.tokens import Tokenized, tokenize, within_length

TOKEN_IDS = datasets.List(datasets.Value("int32"))


@dataclass(frozen=True)
class Encoding:
    """What turns records into tokens.

    Attributes:
        tokenizer: The model's.
        settings: The recipe's keys about data.
        max_length: The most tokens that an example may have.
        vision: What writes the tokens of pictures, if the data has any.
    """

    tokenizer: PreTrainedTokenizerBase
    settings: DataSettings
    max_length: int
    vision: Vision | None = None

    @cached_property
    def template(self) -> ChatTemplate:
        """The tokenizer's chat template, with what it has found in the chats so far."""
        return ChatTemplate(self.tokenizer)

    def tokenize(self, records: Iterable[Record]) -> Iterator[Tokenized]:
        """Yield the tokens and the labels of each record."""
        return tokenize(records, self.tokenizer, self.template, self.max_length, self.vision)


@dataclass(frozen=True)
class RowFormat:
    """Rows of text whose labelled tokens are learned. Subclasses make the rows of other tasks.

    Attributes:
        columns: The class that makes a record of a data set's row.
        features: What a stored row holds, beside any `pictures`.
        legend: Says what the marks in the rows' text mean, for a dry run.
    """

    columns: ClassVar[type[Columns]] = Columns
    features: ClassVar[Mapping[str, Any]] = dict.fromkeys(COLUMNS, TOKEN_IDS)
    legend: ClassVar[str] = "The model learns the tokens in ⟦ ⟧, and only reads the others."

    def rows(self, records: Iterable[Any], encoding: Encoding) -> Iterator[dict[str, Any]]:
        """Yield the rows to store for `records`."""
        settings, max_length = encoding.settings, encoding.max_length
        examples = within_length(encoding.tokenize(records), max_length, cut=settings.max_length is not None)
        return pack(examples, row_length(settings, max_length), settings.packing)

    def sequences(self, row: dict[str, Any]) -> dict[str, Row]:
        """Return the labelled sequences that the model reads for `row`, each under a heading that may be empty."""
        return {"": row}
