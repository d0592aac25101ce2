"""Bring messages and tools from the forms of OpenAI, ShareGPT, TRL and Axolotl into the one that templates take."""

import json
from collections.abc import Mapping
from typing import Any

from hf_moe.data.media import media_field
from hf_moe.data.pictures.references import PICTURE_FIELDS, is_picture_part, read_picture_part, read_pictures
from hf_moe.data.records import (
    MAX_CHARACTERS,
    PICTURE,
    TOO_DEEP,
    TOO_LONG,
    Message,
    Picture,
    as_text,
    as_word,
    check_size,
    fold,
)

REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "ai", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "observation", "ipython"), "tool"),
}
# Each of these, if false or 0, makes a turn one that is read and not learned.
_SWITCHES = ("weight", "train", "training", "loss", "loss_mask")
_MASKS = ("masked", "mask")  # and each of these, if true
_UNSUPPORTED = ("train_detail", "training_detail", "loss_scale")
_TEXT_KEYS = ("text", "value", "content")  # under which a part of a message holds its text


def read_messages(value: Any) -> list[Message]:
    """Return the turns in `value`: a list, one message, or either as JSON. A turn not to learn gets `weight` 0."""
    return [_message(message) for message in read_list(value, "messages")]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return the tools' definitions in `value`: a list, one tool, or either as JSON."""
    return [_as_function(tool, "a tool") for tool in read_list(value, "tools")]


def read_list(value: Any, name: str) -> list[Any]:
    """Return `value` as a list, which may be empty. `name` says in an error what it holds."""
    value = from_json(value, name) or []
    if not isinstance(value, list | Mapping):
        raise ValueError(f"expected a list of {name}, not {value!r:.60}.")
    return value if isinstance(value, list) else [value]


def from_json(value: Any, name: str) -> Any:
    """Decode `value` if it is a string, as a table's cell or an API holds it. `name` says in an error what it holds."""
    if not isinstance(value, str):
        return value
    if len(value) > MAX_CHARACTERS:
        raise ValueError(TOO_LONG)
    try:
        decoded = json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"the {name} {value!r:.60} are not JSON ({error}). Write them with json.dumps.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_size(decoded)
    return decoded


def _message(written: Any) -> Message:
    written = from_json(written, "messages") if isinstance(written, str) and written.startswith("{") else written
    fields = {fold(key): value for key, value in written.items()} if isinstance(written, Mapping) else {}
    has_content = fields.keys() & {"content", "value", "tool_calls", "function_call", "refusal"}
    # Arrow gives every message the keys of all, and templates test whether a key is there.
    fields = {key: value for key, value in fields.items() if value is not None}
    speaker = fields.pop("role" if "role" in fields else "from", None)
    if speaker is None or not has_content:
        raise ValueError(f"a message needs a 'role' and a 'content' (or 'from' and 'value'), unlike {written!r:.80}.")
    name = fold(str(speaker))
    role = _OTHER_NAMES.get(name, name)
    if role not in _ROLES:
        raise ValueError(f"unknown role {speaker!r}. Use one of {', '.join(_ROLES)}.")
    for key in filter(fields.get, _UNSUPPORTED):
        raise ValueError(f"a message has {key!r}, but only whole turns of text can be learned. Remove it.")

    content = fields.pop(next((key for key in ("content", "value", "refusal") if key in fields), ""), None)
    content, pictures = _take_pictures(content, fields, role)
    if media := media_field({key: value for key, value in fields.items() if key not in REASONING}):
        raise ValueError(f"a message has {media!r}, which is not read. Put a picture under 'images', or remove it.")
    if role == "assistant" and isinstance(content, list) and (thoughts := list(filter(_is_thought, content))):
        fields.setdefault(REASONING[0], "".join(_text_of(part, (*REASONING, *_TEXT_KEYS)) for part in thoughts))
        content = [part for part in content if not _is_thought(part)]
    calls = read_list(fields.pop("tool_calls", None) or fields.pop("function_call", None), "tool_calls")
    if name in ("function_call", "tool_call") and not calls:
        calls, content = read_list(content, "tool_calls"), None
    message: Message = {"role": role, "content": _content(content, role)}
    if pictures:
        if message["content"].count(PICTURE) != len(pictures):
            raise ValueError(f"the text beside a picture holds {PICTURE!a}, which is no character. Remove it.")
        message["pictures"] = pictures
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    learned = {is_on(key, fields.pop(key)) != (key in _MASKS) for key in (*_SWITCHES, *_MASKS) if key in fields}
    if learned and (role != "assistant" or False in learned):
        message["weight"] = int(all(learned))
    reasoning = {key: as_text(fields.pop(key)) for key in REASONING if key in fields}
    return message | {key: text for key, text in reasoning.items() if text} | fields


def is_on(key: str, value: Any) -> bool:
    """Return whether the `value` of the switch `key` is on. It may be a table's cell."""
    word = as_word(value)
    if word not in ("0", "false", "1", "true"):
        raise ValueError(
            f"{key} is {value!r:.40}, but a text is learned fully or not at all. Write 1 or 0, or rename it."
        )
    return word in ("1", "true")


def _take_pictures(content: Any, fields: dict[str, Any], role: str) -> tuple[Any, tuple[Picture | None, ...]]:
    """Return `content` with `PICTURE` for each picture of its message, and those pictures. None is an empty place.

    Pictures among the message's other `fields` are removed from there, and go before its text.
    """
    if isinstance(fields.get("pictures"), tuple):  # The message has been read before: JSON and Arrow give no tuple.
        return content, fields.pop("pictures")
    attached = [picture for key in PICTURE_FIELDS for picture in read_pictures(fields.pop(key, None))]
    parts = content if isinstance(content, list) else [content]
    # A tool's result is any JSON, in which a key "image" may mean anything.
    is_result = role == "tool" and not all(isinstance(part, Mapping) and "type" in part for part in parts)
    inside = [] if is_result else [read_picture_part(part) for part in parts if is_picture_part(part)]
    if not attached and not inside:
        return content, ()
    if role == "assistant":
        raise ValueError("an assistant's turn has a picture, but the model writes only text. Move it to a user's turn.")
    marked = (PICTURE if is_picture_part(part) else _part(part) for part in parts)
    return PICTURE * len(attached) + (_content(content, role) if is_result else "".join(marked)), (*attached, *inside)


def _content(content: Any, role: str) -> str:
    is_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if role == "tool" and isinstance(content, list | Mapping | float | bool) and not (is_parts and content):
        return json.dumps(content, ensure_ascii=False, default=str)  # a result, stored as the tool gave it
    return "".join(map(_part, content)) if isinstance(content, list) else as_text(content)


def _part(part: Any) -> str:
    if not isinstance(part, Mapping):
        return as_text(part)
    kind = _type_of(part)
    if kind not in ("text", "input_text", "output_text") or not part.keys() & _TEXT_KEYS:
        raise ValueError(
            f"a message has a part of type {kind!r}, but only pictures and parts such as "
            f"{{'type': 'text', 'text': ...}} are read, unlike {part!r:.60}. Remove the part or its row."
        )
    return _text_of(part, _TEXT_KEYS)


def _type_of(part: Mapping[str, Any]) -> str:
    return fold(str(part.get("type") or "text"))


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and _type_of(part) in ("thinking", "reasoning", "reasoning_text")


def _text_of(part: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    text = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(text, Mapping) and "value" in text:  # as OpenAI's Assistants API writes it
        text = text["value"]
    return as_text(text)


def _call(written: Any) -> dict[str, Any]:
    call = _as_function(written, "a tool call")
    function = call["function"]
    arguments = from_json(function.pop("arguments", function.pop("parameters", None)), "arguments") or {}
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {function['name']} are {arguments!r:.60}. Store them as one JSON object.")
    function["arguments"] = arguments
    return call


def _as_function(written: Any, kind: str) -> dict[str, Any]:
    """Older formats give the function alone, without the {"type": "function", "function": ...} around it."""
    entry = from_json(written, "tools")
    entry = {key: value for key, value in entry.items() if value is not None} if isinstance(entry, Mapping) else {}
    if "function" not in entry:
        around = {key: entry.pop(key) for key in ("id", "type") if key in entry}
        entry = around | {"type": "function", "function": entry}
    function = from_json(entry["function"], "tools")
    if not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError(f"{kind} needs a function with a 'name', unlike {written!r:.80}.")
    return entry | {"function": dict(function)}
