"""Rows that compare two answers to one prompt: a chosen one and a rejected one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_moe.data.columns import as_turns, is_turns
from hf_moe.data.formats.answers import Splitter, TaskColumns, labelled, shared_length, without_documents
from hf_moe.data.formats.base import TOKEN_IDS, Encoding, RowFormat
from hf_moe.data.packing import Row
from hf_moe.data.pictures.batches import store_picture
from hf_moe.data.records import Answered, Chat, LeftOut, Preference, as_text, fold


class PreferenceColumns(TaskColumns):
    """Reads `chosen` and `rejected`. Without a column of prompts, the prompt is what both of them start with."""

    answers = ("chosen", "rejected")
    needs_prompt = False

    def record(self, row: dict[str, Any], names: list[str], rest: dict[str, Any], where: str) -> Preference | LeftOut:
        name, (*given, chosen, rejected) = fold(names[0]), (row[name] for name in names)
        if is_turns(chosen) != is_turns(rejected) and chosen and rejected:
            raise ValueError("one of 'chosen' and 'rejected' is text, and the other messages. Write both in one form.")
        if chosen == rejected:
            return LeftOut("have the same answer twice")
        prompt, chosen, rejected = (given[0], chosen, rejected) if given and given[0] else _parted(chosen, rejected)
        better, worse = (self.answered(name, prompt, answer, rest, where) for answer in (chosen, rejected))
        if not (isinstance(better, Answered) and isinstance(worse, Answered)):
            return LeftOut("lack one of their two answers")
        if not _prompt_of(better) or _prompt_of(better) != _prompt_of(worse):
            raise ValueError("'chosen' and 'rejected' do not follow one prompt. Give it in a column 'prompt'.")
        if any(map(_has_late_picture, (better, worse))):
            raise ValueError("a picture follows the start of an answer. Move the turns up to it into 'prompt'.")
        return Preference(better, worse)


@dataclass(frozen=True)
class Preferences(RowFormat):
    """The rows of TRL's DPOTrainer."""

    columns = PreferenceColumns
    features: ClassVar[Mapping[str, Any]] = dict.fromkeys(("prompt_ids", "chosen_ids", "rejected_ids"), TOKEN_IDS)
    legend = "The model learns to prefer the chosen answer to the rejected one. Their tokens are in ⟦ ⟧."

    def rows(self, records: Iterable[Any], encoding: Encoding) -> Iterator[dict[str, Any]]:
        with closing(Splitter(encoding)) as splitter:
            for record in without_documents(records):
                if split := splitter.split(record.chosen, record.rejected):
                    row = dict(zip(self.features, [split.prompt, *split.answers], strict=True))
                    yield row | {"pictures": list(map(store_picture, split.pictures))} if split.pictures else row

    def sequences(self, row: dict[str, Any]) -> dict[str, Row]:
        return {name: labelled(row["prompt_ids"], row[f"{name}_ids"]) for name in ("chosen", "rejected")}


class _ScoredColumns(PreferenceColumns):
    def record(self, row: dict[str, Any], names: list[str], rest: dict[str, Any], where: str) -> Preference | LeftOut:
        if rest.get("margin"):
            raise ValueError("the column 'margin' is not supported, and would have no effect. Remove it.")
        return super().record(row, names, rest, where)


@dataclass(frozen=True)
class ScoredPairs(RowFormat):
    """The rows of TRL's RewardTrainer, in which each answer comes with its prompt."""

    columns = _ScoredColumns
    features: ClassVar[Mapping[str, Any]] = dict.fromkeys(("chosen_ids", "rejected_ids"), TOKEN_IDS)
    legend = "The model reads each text in ⟦ ⟧, and learns to score the chosen one above the rejected one."

    def rows(self, records: Iterable[Any], encoding: Encoding) -> Iterator[dict[str, Any]]:
        for row in Preferences().rows(records, encoding):
            yield {name: row["prompt_ids"] + row[name] for name in self.features}

    def sequences(self, row: dict[str, Any]) -> dict[str, Row]:
        return {name: labelled([], row[f"{name}_ids"]) for name in ("chosen", "rejected")}


def _parted(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """Return what two texts or two chats start with, and the rest of each."""
    if is_turns(chosen) or is_turns(rejected):
        chosen, rejected = as_turns(chosen, "assistant"), as_turns(rejected, "assistant")
        length = shared_length(chosen, rejected)
    else:
        chosen, rejected = as_text(chosen), as_text(rejected)
        length = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))  # a space belongs to the next word
    return chosen[:length], chosen[length:], rejected[length:]


def _has_late_picture(example: Answered) -> bool:
    return isinstance(example, Chat) and any("pictures" in turn for turn in example.messages[example.answers[0] :])


def _prompt_of(example: Answered) -> Any:
    return example.messages[: example.answers[0]] if isinstance(example, Chat) else example.prompt
