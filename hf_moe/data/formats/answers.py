"""What the formats share whose rows keep a prompt and its answers apart.

They are cut where TRL's trainers cut them. An answer is all that follows its prompt, so it includes what the template
writes after the end of the turn.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from hf_moe.data.columns import Columns, Layout, listed, only_match, task_for
from hf_moe.data.formats.base import Encoding
from hf_moe.data.packing import Row
from hf_moe.data.records import Answered, AnyRecord, Chat, Document, LeftOut, fold
from hf_moe.data.tokens import IGNORED, PlacedPicture, opening_ids

logger = logging.getLogger(__name__)

_PROMPTS = ("prompt", "question", "instruction")


class TaskColumns(Columns):
    """Reads rows that have a prompt and the columns `answers`, and names the right task for any others.

    Attributes:
        answers: The columns that a row needs besides its prompt.
        needs_prompt: Whether the prompt must have a column of its own.
    """

    answers: ClassVar[Layout]
    needs_prompt: ClassVar[bool] = True

    def found_in(self, names: Iterable[str]) -> list[Layout]:
        present = {fold(name) for name in names}
        layouts = [(prompt, *self.answers) for prompt in ([self.prompt] if self.prompt else _PROMPTS)]
        layouts += [] if self.prompt or self.needs_prompt else [self.answers]
        return [layout for layout in layouts if present.issuperset(map(fold, layout))][:1]

    def choose(self, names: list[str]) -> list[str]:
        if found := self.found_in(names):
            return [only_match(wanted, names) for wanted in found[0]]
        way_out = "Rename the columns, or name that of the prompts with dataset_prompt_field."
        if not self.prompt and (task := task_for(names)):
            way_out = f"That is data for --task {task}."
        raise ValueError(
            f"no column {listed([(self.prompt or 'prompt', *self.answers)])} among {names!r:.300}. {way_out}"
        )

    def read(self, row: Any, where: str) -> AnyRecord | LeftOut:
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"expected an object with {listed([('prompt', *self.answers)])}, not {row!r:.60}.")
            row = {name: value if value == value else None for name, value in row.items()}  # pandas' gaps are NaN
            names = self.choose(list(row))
            rest = {fold(name): value for name, value in row.items() if name not in names}
            return self.record(row, names, self.with_pictures_read(rest), where)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    def record(self, row: dict[str, Any], names: list[str], rest: dict[str, Any], where: str) -> AnyRecord | LeftOut:
        """Return the record in the columns `names` of `row`. `rest` holds the others, by their folded names."""
        raise NotImplementedError


def without_documents(records: Iterable[Any]) -> Iterator[Any]:
    """Pass `records` on, and refuse the plain text that a file without columns gives."""
    for record in records:
        if isinstance(record, Document):
            raise ValueError("the data is plain text, without columns. That is data for --task sft.")
        yield record


def prompt_ids(example: Answered, encoding: Encoding) -> list[int]:
    """Return the tokens that the model would be given in order to write the answer of `example`."""
    tokenizer = encoding.tokenizer
    if isinstance(example, Chat):
        text = encoding.template.prompt(example.messages[: min(example.answers, default=None)], example)
        if encoding.vision is not None:
            text = encoding.vision.expand(example, text, []).text
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    ids, opening = tokenizer(example.prompt, add_special_tokens=False, verbose=False).input_ids, opening_ids(tokenizer)
    return ids if ids[:1] == opening else opening + ids


def shared_length(*sequences: Sequence[Any]) -> int:
    """Return the length of what all `sequences` start with."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda items: all(item == items[0] for item in items), columns))


def labelled(prompt: list[int], answer: list[int]) -> Row:
    """Return `prompt` and `answer` as one sequence, with labels on the answer."""
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


class Split(NamedTuple):
    """The token ids of a prompt and of each of its answers, and the pictures in the prompt."""

    prompt: list[int]
    answers: list[list[int]]
    pictures: Sequence[PlacedPicture]


class Splitter:
    """Tokenizes answers apart from their prompt, and keeps them within the length limit. Close it to get warnings."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._shortened = self._dropped = 0

    def split(self, *examples: Answered) -> Split | None:
        """Return the prompt that the `examples` share and each one's answer, or None if the prompt is too long."""
        settings, max_length = self._encoding.settings, self._encoding.max_length
        tokenized = list(self._encoding.tokenize(examples))
        texts, pictures = [example.ids for example in tokenized], tokenized[0].pictures
        prompt = prompt_ids(examples[0], self._encoding)
        start = shared_length(prompt, *texts)  # the prompt's last token may have merged with an answer's first
        if max(map(len, texts)) > max_length:
            if settings.max_length is None:
                raise ValueError(
                    f"{examples[0].where}: the example is longer than the model's {max_length:,} positions. Shorten "
                    f"or remove it, or set max_length: {max_length} to cut it there."
                )
            if start >= max_length:
                self._dropped += 1
                return None
            self._shortened += 1
        if pictures and pictures[-1].stop > start:
            raise ValueError(
                f"{examples[0].where}: the chat template writes the prompt differently once an answer follows, so a "
                "picture would count as part of the answer. Set chat_template_path to another template."
            )
        return Split(prompt[:start], [text[start:max_length] for text in texts], pictures)

    def close(self) -> None:
        limit = f"max_length={self._encoding.max_length}. Raise or remove it to learn all."
        if self._shortened:
            logger.warning(f"{self._shortened:,} example(s) were cut to {limit}")
        if self._dropped:
            logger.warning(f"{self._dropped:,} example(s) were left out, as the prompt fills {limit}")
