"""What a row of a data set means: a document, a prompt with its completion, or a chat."""

import json
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    """Plain text, all of it learned. A long file comes as several passages, so that it need not fit in memory."""

    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Completion:
    """A prompt, which is only read, and the completion to learn."""

    prompt: str
    completion: str

    @property
    def text(self) -> str:
        return self.prompt + self.completion


@dataclass(frozen=True)
class Chat:
    """A conversation, of which the assistant's turns from `first_learned` on are learned."""

    messages: list[Message]
    first_learned: int = 0

    @property
    def answers(self) -> list[int]:
        return [i for i in range(self.first_learned, len(self.messages)) if self.messages[i]["role"] == "assistant"]

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


Record = Document | Completion | Chat


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. With none, the usual names are looked for."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    @property
    def layouts(self) -> list[tuple[str, ...]]:
        """Each set of columns that would make a record."""
        pair = (self.prompt or "prompt", self.completion or "completion")
        if self.text:
            return [(self.text,)]
        return [pair] if self.prompt or self.completion else [("text",), ("messages",), pair]

    def found_in(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        """The layouts that `names` hold, whatever their letter case."""
        present = {_fold(name) for name in names}
        return [layout for layout in self.layouts if present.issuperset(map(_fold, layout))]

    def choose(self, names: list[str]) -> list[str]:
        """Those of `names` that make the record."""
        found = self.found_in(names)
        way_out = "Name the one to use with dataset_text_field, or dataset_prompt_field and dataset_completion_field."
        if not found:
            raise ValueError(f"no column {_listed(self.layouts)} among {names!r:.300}. {way_out}")
        if len(found) > 1:
            raise ValueError(f"the text could be in {_listed(found)}. {way_out}")
        return [_only_match(wanted, names) for wanted in found[0]]

    def read(self, row: Any, where: str) -> Record | None:
        """The record in `row`, or None if it has nothing to learn. `where` opens any error."""
        try:
            if isinstance(row, str):
                return _document(row)
            if not isinstance(row, Mapping):
                raise ValueError(f'expected an object such as {{"text": "..."}}, not {row!r:.60}.')
            names = self.choose(list(row))
            if len(names) == 2:
                return _pair(row[names[0]], row[names[1]])
            value = row[names[0]]
            is_chat = isinstance(value, list) or _fold(names[0]) == "messages"
            return _chat([], value) if is_chat else _document(value)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None


def compose(text: str) -> str:
    """Join accents to their letters, as the tokenizers' own training text has them."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is half of a character, cut off from the rest. Remove it.") from None
    return unicodedata.normalize("NFC", text)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _listed(layouts: list[tuple[str, ...]]) -> str:
    return " or ".join(" with ".join(map(repr, layout)) for layout in layouts)


def _only_match(wanted: str, names: list[str]) -> str:
    matches = [name for name in names if name == wanted] or [name for name in names if _fold(name) == _fold(wanted)]
    if len(matches) > 1:
        raise ValueError(f"the columns {matches} have the same name. Rename all but one.")
    return matches[0]


def _string(value: Any) -> str:
    # A float is refused: 1.50 has already become 1.5.
    if value is not None and type(value) not in (str, int):
        raise ValueError(f"expected text, not {value!r:.60}. Store it as a string.")
    return "" if value is None else compose(str(value))


def _document(value: Any) -> Document | None:
    text = _string(value).strip()
    return Document(text) if text else None


def _pair(prompt: Any, completion: Any) -> Completion | Chat | None:
    if isinstance(prompt, list):
        return _chat(prompt, completion)
    record = Completion(_string(prompt), _string(completion))
    return record if record.completion.strip() else None


def _chat(context: list[Any], learned: Any) -> Chat | None:
    if not learned:
        return None
    if isinstance(learned, str):  # as a table's cell holds it
        try:
            learned = json.loads(learned)
        except json.JSONDecodeError as error:
            raise ValueError(f"the messages {learned!r:.60} are not JSON ({error}).") from None
    if not isinstance(learned, list):
        raise ValueError(f"expected a list of messages, not {learned!r:.60}.")
    chat = Chat([_message(message) for message in context + learned], len(context))
    return chat if chat.answers else None


_ROLES = ("system", "developer", "user", "assistant", "tool")


def _message(message: Any) -> Message:
    fields = {_fold(key): value for key, value in message.items()} if isinstance(message, Mapping) else {}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise ValueError(f"a message needs a 'role' and a 'content', unlike {message!r:.80}.")
    role = _fold(str(fields["role"]))
    if role not in _ROLES:
        raise ValueError(f"unknown role {fields['role']!r}. Use one of {', '.join(_ROLES)}.")
    # Arrow gives every message the keys of all, and templates test whether a key is there.
    present = {key: value for key, value in fields.items() if value is not None}
    return present | {"role": role, "content": _string(fields.get("content"))}
