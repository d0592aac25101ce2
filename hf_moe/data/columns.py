"""Make a record of a data set's row, going by its columns."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_moe.data.chats.messages import REASONING, from_json, is_on, read_list, read_messages, read_tools
from hf_moe.data.media import media_field
from hf_moe.data.pictures.references import PICTURE_FIELDS, place_pictures, read_pictures, without_pictures
from hf_moe.data.records import (
    Answered,
    AnyRecord,
    Chat,
    Completion,
    Document,
    LeftOut,
    Message,
    Record,
    as_text,
    as_word,
    fold,
)

logger = logging.getLogger(__name__)

Layout = tuple[str, ...]
_USUAL: list[Layout] = [("text",), ("messages",), ("prompt", "completion")]
# ShareGPT's, Alpaca's and Dolly's. They count only where a row has none of the usual ones.
_OTHERS: list[Layout] = [("conversations",), ("conversation",), ("instruction", "output"), ("instruction", "response")]
_CHATS = ("messages", "conversations", "conversation")
_INSTRUCTION = ("instruction", "input", "context")
_SYSTEM = ("system", "system_prompt", "system_message")
# The key under which a row's pictures lie among its other columns, once read. No folded name has a capital.
_PICTURES = "Pictures"
_CONTEXT = (*_SYSTEM, "history", "tools", "functions", _PICTURES)  # which only a chat has a place for
# Columns that seem meant to be learned, beside a record that has no place for them.
_ANSWERS = ("completion", "response", "output", "answer")
_BESIDE_A_DOCUMENT = (*_SYSTEM, *_ANSWERS, *PICTURE_FIELDS, "tools", "history", "weight")
_BESIDE_AN_ANSWER = (*_INSTRUCTION, *REASONING, *_ANSWERS, "rationale", "label")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. With none, the usual names are looked for."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    image: str | None = None
    _unused: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @property
    def named(self) -> Layout | None:
        """The columns that make a record, if the user named any."""
        if self.text:
            return (self.text,)
        return (self.prompt or "prompt", self.completion or "completion") if self.prompt or self.completion else None

    def found_in(self, names: Iterable[str]) -> list[Layout]:
        """Return the sets of columns among `names` that would make a record, whatever their letter case."""
        present = {fold(name) for name in names}

        def among(layouts: list[Layout]) -> list[Layout]:
            return [layout for layout in layouts if present.issuperset(map(fold, layout))]

        return among([self.named]) if self.named else among(_USUAL) or among(_OTHERS)

    def choose(self, names: list[str]) -> list[str]:
        """Return the columns among `names` that make the record, or raise if that is not clear."""
        found = self.found_in(names)
        way_out = "Name the one to use with dataset_text_field, or dataset_prompt_field and dataset_completion_field."
        if not found:
            way_out = _preference(map(fold, names)) or way_out
            if not self.named and task_for(names) == "grpo":
                way_out += " Prompts without answers are data for --task grpo."
            wanted = listed([self.named] if self.named else [*_USUAL, _OTHERS[0], _OTHERS[2]])
            raise ValueError(f"no column {wanted} among {names!r:.300}. {way_out}")
        if len(found) > 1:
            raise ValueError(f"the text could be in {listed(found)}. {way_out}")
        return [only_match(wanted, names) for wanted in found[0]]

    def read(self, row: Any, where: str) -> AnyRecord | LeftOut:
        """Return the record in `row`. `where` names its file and line, for errors."""
        try:
            if isinstance(row, str):
                return _document(row)
            if not isinstance(row, Mapping):
                raise ValueError(f'expected an object such as {{"text": "..."}}, not {row!r:.60}.')
            row = {name: value if value == value else None for name, value in row.items()}  # pandas' gaps are NaN
            names = self.choose(list(row))
            values = [row[name] for name in names]
            is_chat = fold(names[0]) in _CHATS or isinstance(values[0], list) or (self.text and is_turns(values[0]))
            rest = {fold(name): value for name, value in row.items() if name not in names}
            if len(names) == 1 and not is_chat:
                if as_word(rest.get("weight")) in ("0", "false"):
                    return LeftOut("have weight 0")
                return self._name_unused(_document(values[0]), rest, _BESIDE_A_DOCUMENT, where)
            rest = self.with_pictures_read(rest)
            if left_out := self._screen(values[-1], rest):
                return left_out
            record: Record | LeftOut
            if len(names) == 1:
                record = _chat([], read_messages(values[0]), rest, where)
            else:
                record = self.answered(fold(names[0]), values[0], values[1], rest, where)
            return self._name_unused(record, rest, _BESIDE_AN_ANSWER, where)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    def with_pictures_read(self, rest: dict[str, Any]) -> dict[str, Any]:
        """Return a row's other columns, `rest`, with its pictures read. Raise if media would be passed over."""
        keys = [key for key in ([fold(self.image)] if self.image else PICTURE_FIELDS) if key in rest]
        columns = [pictures for key in keys if (pictures := read_pictures(rest[key]))]
        rest = {key: value for key, value in rest.items() if key not in keys}
        way_out = "Name the column of pictures with dataset_image_field, or remove"
        if len(columns) > 1:
            raise ValueError(f"the row has both 'images' and 'image'. {way_out} one.")
        # Beside a row's pictures, a column such as image_id only names them.
        others = {key: value for key, value in rest.items() if not (columns and key.endswith(("_id", "_ids")))}
        if not (self.image and columns) and (key := media_field(others)):
            raise ValueError(f"the row has {key!r}, which is not read. {way_out} this one.")
        return rest | {_PICTURES: next(iter(columns), [])} if keys else rest

    def _name_unused(
        self, record: Record | LeftOut, rest: dict[str, Any], keys: Layout, where: str
    ) -> Record | LeftOut:
        """Return `record`, and warn once of each of the unused columns `keys` that holds something the record lacks."""
        for key in filter(rest.get, keys):
            if key in self._unused or isinstance(record, LeftOut):
                continue
            if key in ("weight", "label"):
                is_idle = as_word(rest[key]) in ("1", "true")
            else:
                is_idle = as_text(str(rest[key])).strip() in record.text
            if not is_idle:
                self._unused.add(key)
                logger.warning(f"{where}: the column {key!r} is not used, so it has no effect on what is learned.")
        return record

    def answered(self, name: str, prompt: Any, completion: Any, rest: dict[str, Any], where: str) -> Answered | LeftOut:
        """Return the record of a prompt in the column `name` and its completion. It is a chat if need be."""
        is_instruction = name in _INSTRUCTION and (not self.named or rest.keys() & _INSTRUCTION)
        if is_instruction and not is_turns(prompt):
            parts = (as_text(prompt if key == name else rest.get(key)) for key in _INSTRUCTION)
            prompt = "\n\n".join(filter(str.strip, parts))
        has_context = is_instruction or rest.keys() & _CONTEXT
        if not (has_context or is_turns(prompt) or is_turns(completion)):
            record = Completion(as_text(prompt), as_text(completion), where)
            return record if record.completion.strip() else LeftOut()
        context, learned = as_turns(prompt, "user"), as_turns(completion, "assistant")
        # In much preference data the completion is the whole conversation, the prompt included.
        asked, whole = ([without_pictures(message) for message in turns] for turns in (context, learned))
        if asked and asked[-1] in whole and whole[0]["role"] != "assistant":
            end = whole.index(asked[-1], len(asked) - 1 if whole[: len(asked)] == asked else 0) + 1
            if asked != context and whole == learned:  # Only the prompt has the pictures.
                context, learned = learned[: max(end - len(context), 0)] + context, learned[end:]
            else:
                context, learned = learned[:end], learned[end:]
        return _chat(_history(rest.get("history")) + context, learned, rest, where)

    def _screen(self, answer: Any, rest: dict[str, Any]) -> LeftOut | None:
        """Heed the columns in `rest` that say whether `answer` should be learned at all."""
        if not self.named and rest.get("chosen") not in (None, answer) and (advice := _preference(rest)):
            raise ValueError(advice)
        for key in ("label", "kto_tag"):
            word = as_word(rest.get(key))
            if word == "false":
                return LeftOut(f"have {key} false")
            if word == "0" and not self.named:
                raise ValueError(
                    f"{key} is 0, which may mark a bad answer or be a class. Write false to leave the row out; to "
                    "learn it, name its columns with dataset_text_field or dataset_completion_field."
                )
        if rest.get("weight") not in (None, "") and not is_on("weight", rest["weight"]):
            return LeftOut("have weight 0")
        return None


def task_for(names: Iterable[str]) -> str | None:
    """Return the task that trains on rows with these columns, if there is one."""
    present = {fold(name) for name in names}
    if {"chosen", "rejected"} <= present:
        return "dpo"
    if {"prompt", "completion", "label"} <= present:
        return "kto"
    if Columns().found_in(present):
        return "sft"
    return "grpo" if "prompt" in present else None


def _preference(names: Iterable[str]) -> str | None:
    if {"chosen", "rejected"} <= set(names):
        return (
            "'chosen' and 'rejected' are preference data, which is for --task dpo. To learn just the chosen ones, set "
            "dataset_completion_field to chosen and dataset_prompt_field to the prompts' column, if there is one, or "
            "else dataset_text_field to chosen."
        )
    return None


def listed(layouts: list[Layout]) -> str:
    """Return `layouts` in words, for an error."""
    return " or ".join(" with ".join(map(repr, layout)) for layout in layouts)


def only_match(wanted: str, names: list[str]) -> str:
    """Return the one of the columns `names` that is called `wanted`, in any letter case."""
    matches = [name for name in names if name == wanted] or [name for name in names if fold(name) == fold(wanted)]
    if len(matches) > 1:
        raise ValueError(f"the columns {matches} have the same name. Rename all but one.")
    return matches[0]


def is_turns(value: Any) -> bool:
    """Return whether a column's `value` holds messages, and not plain text."""
    return bool(_MESSAGES_AS_TEXT.match(value)) if isinstance(value, str) else isinstance(value, list | Mapping)


def as_turns(value: Any, role: str) -> list[Message]:
    """Return a column's `value` as messages. Plain text becomes one, of this `role`."""
    if is_turns(value):
        return read_messages(value)
    return [{"role": role, "content": text}] if (text := as_text(value)).strip() else []


def _document(value: Any) -> Document | LeftOut:
    text = as_text(value).strip()
    return Document(text) if text else LeftOut()


def _history(value: Any) -> list[Message]:
    """Return the turns before a prompt, which `value` holds as messages or pairs of a question and its answer."""
    entries = read_list(value, "history")
    if not all(isinstance(entry, list) and len(entry) == 2 for entry in entries):
        return read_messages(entries)
    return [turn for question, answer in entries for turn in as_turns(question, "user") + as_turns(answer, "assistant")]


def unanswered(prompt: Any, rest: dict[str, Any], where: str) -> Completion | Chat | LeftOut:
    """Return the record of a `prompt` that has no answer yet. It is a chat if need be, by the columns in `rest`."""
    if not (turns := as_turns(prompt, "user")):
        return LeftOut("have no prompt")
    if not (is_turns(prompt) or rest.keys() & _CONTEXT):
        return Completion(as_text(prompt), "", where)
    if turns[-1]["role"] == "assistant":
        raise ValueError("the prompt ends with the assistant's turn, which the model is to write. Remove that turn.")
    messages = _with_system(_history(rest.get("history")) + turns, rest)
    return Chat(place_pictures(messages, rest.get(_PICTURES)), [], _variables(rest), where)


def _with_system(messages: list[Message], rest: dict[str, Any]) -> list[Message]:
    for key in _SYSTEM:
        system = as_turns(rest.get(key), "system")
        if system and messages and system != messages[:1]:
            if messages[0]["role"] in ("system", "developer"):
                raise ValueError(f"the column {key!r} and the first message are different system prompts. Keep one.")
            messages = system + messages
    return messages


def _chat(context: list[Message], learned: list[Message], rest: dict[str, Any], where: str) -> Chat | LeftOut:
    messages = place_pictures(_with_system(context + learned, rest), rest.get(_PICTURES))
    places = range(len(messages) - len(learned), len(messages))
    answers = [i for i in places if messages[i]["role"] == "assistant" and messages[i].get("weight", 1)]
    if not any(messages[i]["content"].strip() or messages[i].get("tool_calls") for i in answers):
        return LeftOut()
    return Chat(messages, answers, _variables(rest), where)


def _variables(rest: dict[str, Any]) -> dict[str, Any]:
    chosen = from_json(rest.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(chosen, Mapping):
        raise ValueError(f'chat_template_kwargs is {chosen!r:.60}. Write an object: {{"enable_thinking": false}}.')
    given = {
        "tools": read_tools(rest.get("tools") or rest.get("functions")),
        "documents": read_list(rest.get("documents"), "documents"),
    }
    return {key: value for key, value in chosen.items() if value is not None} | {k: v for k, v in given.items() if v}
