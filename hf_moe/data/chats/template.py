"""Render a chat by its template, and find the parts of the text that the model would have written.

Few templates mark those parts. Rendering each prefix of a chat takes quadratic time, and misleads where a template
treats the last turn differently, as those of reasoning models do. So the chat is rendered once more with marks in the
turns of the others: what stands between two of them is the assistant's, less the delimiters that `Turns` knows.
"""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from hf_moe.data.chats.channels import merge_channels
from hf_moe.data.chats.messages import REASONING
from hf_moe.data.chats.turns import MARK, Turns
from hf_moe.data.records import PICTURE, Chat, Message, find_half

logger = logging.getLogger(__name__)

Span = tuple[int, int]
# For base models. It needs no new token, so the embeddings stay as they are.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_READS_CHANNEL = re.compile(r"""\.channel\b|["']channel["']""")
_MARKED_TURN = re.compile(rf"{MARK}(\d+)~(.*?){MARK}", re.DOTALL)
_OTHER_TEMPLATE = "Set chat_template_path to one that renders it, or remove it from the data."
_EDGE = 2000  # characters


class ChatTemplate:
    """Renders chats by the template of `tokenizer`, or by a plain one if it has none.

    Attributes:
        end_ids: The tokens with which the model ends a turn, in the chats so far.
        relabelled: Maps the token that ends an earlier answer to the one that the model wrote there, if they differ.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.end_ids: set[int] = set()
        self.relabelled: dict[int, int] = {}
        self._tokenizer = tokenizer
        self._added, self._special = tokenizer.get_added_vocab(), tokenizer.special_tokens_map
        self._turns = lru_cache(64)(self._probe)
        self._takes_only_parts = lru_cache(8)(self._probe_parts)
        self._warned: set[str] = set()

    def text(self, chat: Chat) -> str:
        """Return `chat` as the template renders it."""
        return self.render(dataclasses.replace(chat, answers=[]))[0]

    def prompt(self, messages: list[Message], chat: Chat) -> str:
        """Return these first `messages` of `chat` as text, with what opens the assistant's turn after them."""
        opening = dataclasses.replace(chat, messages=messages, answers=[])
        return self.render(opening, add_generation_prompt=True)[0]

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> tuple[str, list[Span]]:
        """Return `chat` as text, and the spans to learn. Raises if the template would drop a part that matters."""
        variables = chat.variables
        if not _READS_CHANNEL.search(self._source(variables)):
            chat = merge_channels(chat)
        options = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        try:
            try:
                turns = self._turns(self._source(variables), json.dumps(options, default=str))
            except ValueError:
                self._render(chat.messages, variables)  # rather an error about the user's chat than a made-up one
                raise
            messages = [_adapted(message, turns) for message in chat.messages]
            prompting: dict[str, Any] = {"add_generation_prompt": True} if add_generation_prompt else {}
            text, marked = self._render(messages, variables, marks=bool(chat.answers), **prompting)
            if not chat.answers:
                return text, []
            skeleton = self._render([_marked(*item) for item in enumerate(messages)], variables)[0]
            places = {int(match[1]): match for match in _MARKED_TURN.finditer(skeleton)}
            self._check(chat, turns, text, places)
            if marked and len(chat.answers) == sum(message["role"] == "assistant" for message in messages):
                return text, marked
            spans = list(_spans(chat, turns, text, places, skeleton))
        except ValueError as error:
            raise ValueError(f"{chat.where}: the chat template {error}".removeprefix(": ")) from None
        if marked:
            return text, list(_overlapping(marked, spans))
        if turns.is_open and chat.answers[-1] == len(messages) - 1:
            text += turns.call_end if "tool_calls" in messages[-1] else turns.answer_end
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _source(self, variables: dict[str, Any]) -> str:
        if self._tokenizer.chat_template is None:
            return PLAIN_CHAT_TEMPLATE
        return self._tokenizer.get_chat_template(tools=variables.get("tools"))

    def _render(
        self, messages: list[Message], variables: dict[str, Any], source: str = "", marks: bool = False, **options: Any
    ) -> tuple[str, list[Span]]:
        """Render as `apply_chat_template` does. That gives the marks only after tokenizing the chat, however long."""
        source = source or self._source(variables)
        options = self._special | variables | options
        marks, only_parts = marks and bool(_GENERATION.search(source)), self._takes_only_parts(source)
        try:
            texts, spans = render_jinja_template(
                [[_in_parts(message) if only_parts or "pictures" in message else message for message in messages]],
                chat_template=source,
                return_assistant_tokens_mask=marks,
                **options,
            )
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise ValueError(f"refuses {messages!r:.120}: {error}") from None
        if half := find_half(texts[0]):
            raise ValueError(f"is given {half!a}, half of a character. Remove it.")
        return texts[0], spans[0] if marks else []

    def _probe_parts(self, source: str) -> bool:
        """Return whether a template drops a content that is a string, and takes a list of parts, as LLaVA's does."""

        def shows(message: Message) -> bool:
            with suppress(jinja2.TemplateError, TypeError, RecursionError):
                return MARK in render_jinja_template([[message]], chat_template=source, **self._special)[0][0]
            return False

        question = {"role": "user", "content": MARK}
        return not shows(question) and shows(_in_parts(question))

    def _probe(self, source: str, options: str) -> Turns:
        render = partial(self._render, variables=json.loads(options), source=source)
        turns = Turns(lambda messages, **options: render(messages, **options)[0], self._added)
        for end in {turns.answer_end, turns.call_end}:
            if end in self._added and end.strip():
                self.end_ids.add(self._added[end])
            else:
                self._warn(
                    f"The chat template ends a turn with {end!r}, which is no special token of this tokenizer, so the "
                    "model will not stop there by itself. Give `stop_strings` to generate, or choose another template."
                )
        if turns.earlier_end != turns.answer_end and {turns.earlier_end, turns.answer_end} <= self._added.keys():
            self.relabelled[self._added[turns.earlier_end]] = self._added[turns.answer_end]
        text, spans = render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], marks=True)
        if spans and not any(turns.answer_end in text[start:stop] for start, stop in spans):
            self._warn(
                f"The chat template's generation marks leave out {turns.answer_end!r}, so the model does not learn to "
                "end its turn. Move {% endgeneration %} behind it, or remove the marks."
            )
        return turns

    def _check(self, chat: Chat, turns: Turns, text: str, places: dict[int, re.Match]) -> None:
        for key in ("tools", "documents"):
            if key in chat.variables and not _reads(self._source(chat.variables), key):
                raise ValueError(f"ignores `{key}`. {_OTHER_TEMPLATE}")
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" and index not in places and message["content"].strip():
                raise ValueError(f"leaves out turn {index + 1}, of the role `{message['role']}`. {_OTHER_TEMPLATE}")
            if message["role"] != "assistant" and message.get("weight"):
                self._warn("Only the assistant's turns are learned, though others have a `weight` or the like", chat)
            if min(len(message.get("tool_calls", ())), 2) > turns.most_calls:
                some = "all but the first of a turn's " if turns.most_calls else ""
                raise ValueError(f"leaves out {some}`tool_calls`. {_OTHER_TEMPLATE}")
        # Reasoning models' templates drop it from earlier turns by design, so this is no error.
        for field in (*REASONING, "<think>", "content"):
            place = 0
            for line in (_first_line(chat.messages[index], field) for index in chat.answers):
                if (place := text.find(line, place)) < 0:
                    self._warn(f"The chat template drops some answers' `{field}`, so it is not learned", chat)
                    break

    def _warn(self, message: str, chat: Chat | None = None) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(f"{message}: first in {chat.where}." if chat else message)


@lru_cache(8)
def _reads(source: str, variable: str) -> bool:
    """Return whether a template uses `variable`, and does not just name it in a comment, string or attribute."""
    tokens = [(kind, value) for _, kind, value in jinja2.Environment().lex(source) if kind != "whitespace"]
    return any(token == ("name", variable) and before[1] != "." for before, token in itertools.pairwise(tokens))


def _adapted(message: Message, turns: Turns) -> Message:
    """Return `message` under the names and in the form that the template reads."""
    if reasoning := next(filter(None, map(message.get, REASONING)), None):
        message = dict.fromkeys(REASONING, reasoning) | message
    if message["role"] == "developer" and not turns.has_developer:
        message = message | {"role": "system"}
    if "tool_calls" in message and turns.arguments_as_json:
        message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
    return message


def _in_parts(message: Message) -> Message:
    """Return `message` with its content as a list of parts, which is how templates take pictures."""
    first, *others = message["content"].split(PICTURE) if "pictures" in message else [message["content"]]
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return message | {"content": [part for part in parts if part.get("text") != ""] or parts}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _marked(index: int, message: Message) -> Message:
    """Return `message` with its text three times and marks around the middle copy, unless it is the assistant's.

    The outer copies satisfy a template that looks at how a text starts or ends, and the middle one shows how long each
    has become in rendering.
    """
    if message["role"] == "assistant":
        return message
    content = message["content"]
    content = content if len(content) < 2 * _EDGE else content[:_EDGE] + content[-_EDGE:]
    return message | {"content": f"{content.rstrip()}{MARK}{index}~{content.strip()}{MARK}{content.lstrip()}"}


def _spans(chat: Chat, turns: Turns, text: str, places: dict[int, re.Match], skeleton: str) -> Iterator[Span]:
    """Yield where the answers stand in `text`. `skeleton` is the chat with marks, at `places`, in the other turns."""
    answers, cursor = set(chat.answers), 0
    in_order = sorted(places.values(), key=re.Match.start)
    ends = {int(a[1]): b.start() - len(b[2]) for a, b in itertools.pairwise(in_order)}
    ends[-1] = in_order[0].start() - len(in_order[0][2]) if in_order else len(skeleton)
    for is_assistant, group in itertools.groupby(enumerate(chat.messages), lambda item: item[1]["role"] == "assistant"):
        if not is_assistant:
            continue
        run = [index for index, _ in group]
        before = next((index for index in range(run[0] - 1, -1, -1) if index in places), -1)
        start = places[before].end() + len(places[before][2]) if before >= 0 else 0
        stop = ends.get(before, len(skeleton))
        # With the end of the turn before, so that no quotation is taken for the answer.
        context = min(len(places[before][2]), _EDGE // 2) if before >= 0 else 0
        found = text.find(skeleton[start - context : stop], cursor)
        cursor = found + context + stop - start
        role, calls = chat.messages[max(before, 0)]["role"], "tool_calls" in chat.messages[run[-1]]
        span = turns.find(text, found + context, cursor, role, calls) if found >= 0 else None
        parts = [] if span is None else turns.split(text, *span) if len(run) > 1 else [span]
        if len(parts) == len(run):
            yield from (part for index, part in zip(run, parts, strict=True) if index in answers)
        elif span and answers.issuperset(run):
            yield span
        elif answers.intersection(run):
            raise ValueError(f"does not show where turn {run[0] + 1} starts and ends. Add generation marks to it.")


def _overlapping(marked: list[Span], spans: list[Span]) -> Iterator[Span]:
    remaining = iter(spans)
    span = next(remaining, None)
    for start, stop in marked:
        while span and span[1] <= start:
            span = next(remaining, None)
        if span and span[0] < stop:
            yield start, stop


def _first_line(message: Message, field: str) -> str:
    """Return the start of a field of `message`, or of the part of its content inside or after <think>."""
    text = message.get(field, "")
    if field in ("<think>", "content"):
        thought, _, answer = message["content"].rpartition("</think>")
        text = answer if field == "content" else thought.rpartition("<think>")[2]
    return text[:_EDGE].strip().partition("\n")[0].strip()
