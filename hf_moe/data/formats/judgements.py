"""Rows of single answers, each labelled as desirable or not."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

import datasets

from hf_moe.data.formats.answers import Splitter, TaskColumns, labelled, without_documents
from hf_moe.data.formats.base import TOKEN_IDS, Encoding, RowFormat
from hf_moe.data.packing import Row
from hf_moe.data.records import Judgement, LeftOut, as_word, fold

_LABELS = {"true": True, "1": True, "false": False, "0": False}


class JudgementColumns(TaskColumns):
    """Reads a prompt, its `completion` and a `label` that is true for a desirable one."""

    answers = ("completion", "label")

    def record(self, row: dict[str, Any], names: list[str], rest: dict[str, Any], where: str) -> Judgement | LeftOut:
        prompt, completion, label = (row[name] for name in names)
        if as_word(label) not in _LABELS:
            raise ValueError(f"label is {label!r:.40}. Write true for a desirable answer, and false for any other.")
        if not prompt:
            return LeftOut("have no prompt")
        example = self.answered(fold(names[0]), prompt, completion, rest, where)
        return example if isinstance(example, LeftOut) else Judgement(example, _LABELS[as_word(label)])


@dataclass(frozen=True)
class Judgements(RowFormat):
    """The rows of TRL's KTOTrainer."""

    columns = JudgementColumns
    features: ClassVar[Mapping[str, Any]] = {
        "prompt_ids": TOKEN_IDS,
        "completion_ids": TOKEN_IDS,
        "label": datasets.Value("bool"),
    }
    legend = "The model learns to write the desirable answers and to avoid the others. Their tokens are in ⟦ ⟧."

    def rows(self, records: Iterable[Any], encoding: Encoding) -> Iterator[dict[str, Any]]:
        with closing(Splitter(encoding)) as splitter:
            for record in without_documents(records):
                if split := splitter.split(record.example):
                    yield dict(zip(self.features, [split.prompt, *split.answers, record.is_desirable], strict=True))

    def sequences(self, row: dict[str, Any]) -> dict[str, Row]:
        return {"desirable" if row["label"] else "undesirable": labelled(row["prompt_ids"], row["completion_ids"])}
