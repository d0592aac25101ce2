"""Find the pictures that a row names or holds, and give each its place in the row's messages. No file is read here."""

import base64
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hf_moe.data.records import PICTURE, Message, Picture

PICTURE_FIELDS = ("images", "image")
"""The columns of a row, and the fields of a message, that hold pictures."""
_TAG = "<image>"  # which marks a picture's place in the text of LLaVA's data, and of much other
_PART_TYPES = ("image", "image_url", "input_image")
_ENCODED_KEYS = ("bytes", "base64", "data")
_SOURCE_KEYS = (*_ENCODED_KEYS, "image", "image_url", "source", "url", "path")
_RESIZING_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_JSON = re.compile(r"""\[\s*["'{\]]|\{\s*["']""")  # unlike the name "[1] cat.png"
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]*")  # of a PNG, a JPEG, a GIF or a WebP


def read_pictures(value: Any) -> list[Picture]:
    """Return the pictures in a column's `value`: none, one, or a list, which a table's cell holds as JSON."""
    if isinstance(value, str) and _JSON.match(value := value.strip()):
        try:
            value = json.loads(value)
        except (json.JSONDecodeError, RecursionError):
            raise ValueError(f"the pictures {value!r:.60} are not JSON. Write them with json.dumps.") from None
    pictures = []
    for entry in value if isinstance(value, list) else [value]:
        if picture := _picture(entry):
            pictures.append(picture)
        elif isinstance(entry, Mapping) and any(entry.values()):
            raise ValueError(f"a picture needs a 'path' or its 'bytes', unlike {entry!r:.60}.")
    return pictures


def is_picture_part(part: Any) -> bool:
    """Return whether this `part` of a message's content is a picture, or the place of one."""
    if not isinstance(part, Mapping):
        return False
    return str(part["type"]).lower() in _PART_TYPES if part.get("type") else any(map(part.get, _PART_TYPES))


def read_picture_part(part: Mapping[str, Any]) -> Picture | None:
    """Return the picture in a message's `part`, or None if the part only marks the place of one in a column."""
    for key in filter(part.get, _RESIZING_KEYS):
        raise ValueError(f"a picture has {key!r}, which would have no effect. Remove it, and set max_image_pixels.")
    return _picture(part)


def place_pictures(messages: list[Message], column: Sequence[Picture] | None) -> list[Message]:
    """Return `messages` with the pictures of their row's `column`, which is None if the row has no such column.

    The pictures fill the empty parts in order, or else the <image> tags. With neither, they open the first question.
    """
    if column is not None and not _count_empty(messages):
        messages = [_with_tags_as_places(message) for message in messages]
    pictures, places = list(column or ()), _count_empty(messages)
    if pictures and not places:
        return _before_first_question(messages, pictures)
    if places != len(pictures):
        raise ValueError(
            f"the messages have {places} place(s) for a picture, but the row has {len(pictures)} picture(s). Give one "
            "for each image part or <image> tag, in a column 'images'."
        )
    return [
        message | {"pictures": tuple(picture or pictures.pop(0) for picture in message["pictures"])}
        if "pictures" in message
        else message
        for message in messages
    ]


def without_pictures(message: Message) -> Message:
    """Return `message` as it would be with its text alone."""
    if "pictures" not in message:
        return message
    text = message["content"].replace(PICTURE, "")
    return {key: value for key, value in message.items() if key != "pictures"} | {"content": text}


def _picture(value: Any, is_encoded: bool = False) -> Picture | None:
    if isinstance(value, Mapping):
        key = next(filter(value.get, _SOURCE_KEYS), None)
        return None if key is None else _picture(value[key], key in _ENCODED_KEYS)
    if not isinstance(value, str | bytes | None):
        raise ValueError(f"a picture is a path, a URL or a file's bytes, unlike {value!r:.60}.")
    if not value or not value.strip():
        return None
    if isinstance(value, bytes):
        return Picture(value)
    value = value.strip()
    if value.startswith("data:"):
        return _decoded(value.partition(",")[2])
    return _decoded(value) if is_encoded or _BASE64.fullmatch(value) else Picture(value)


def _decoded(text: str) -> Picture:
    try:
        return Picture(base64.b64decode(text))
    except ValueError as error:
        raise ValueError(f"the picture {text[:20]!r}... is not complete base64 ({error}). Encode it again.") from None


def _count_empty(messages: list[Message]) -> int:
    return sum(message.get("pictures", ()).count(None) for message in messages)


def _with_tags_as_places(message: Message) -> Message:
    tags = message["content"].count(_TAG)
    if not tags or message["role"] == "assistant" or "pictures" in message:
        return message
    return message | {"content": message["content"].replace(_TAG, PICTURE), "pictures": (None,) * tags}


def _before_first_question(messages: list[Message], pictures: list[Picture]) -> list[Message]:
    if any("pictures" in message for message in messages):
        raise ValueError("the row has pictures both in its messages and in a column. Keep them in one place.")
    before = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    after = messages[len(before) :]
    question = after.pop(0) if after and after[0]["role"] == "user" else {"role": "user", "content": ""}
    content = PICTURE * len(pictures) + question["content"]
    return [*before, question | {"content": content, "pictures": tuple(pictures)}, *after]
