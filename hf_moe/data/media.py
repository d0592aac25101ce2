"""Recognize the columns and the message fields that hold a picture, a video or a sound."""

import re
from collections.abc import Mapping
from typing import Any

_KINDS = "image|img|picture|pic|photo|screenshot|video|audio|attachment|pixel"
_FORMS = "path|file|filename|name|url|uri|link|bytes|base64|b64|data|value|array|id|list"
_MEDIA_NAME = re.compile(rf"({_KINDS})s?([ _-]?({_FORMS})s?)*[ _-]?\d*")
_PICTURE_EXTENSIONS = "png|jpe?g|gif|webp|bmp|tiff?|heic|avif"
_EXTENSIONS = f"{_PICTURE_EXTENSIONS}|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a"
_MEDIA_FILE = re.compile(rf"[^\n]*[^\s.]\.({_EXTENSIONS})(\?\S*)?", re.IGNORECASE)
_LONGEST_PATH = 500


def media_field(fields: Mapping[str, Any]) -> str | None:
    """Return the first of the `fields` that holds media, going by its lower-case name or by its value."""
    filled = (name for name, value in fields.items() if value and value != "[]")
    return next((name for name in filled if _MEDIA_NAME.fullmatch(name) or _is_media(fields[name])), None)


def is_picture_file(name: str) -> bool:
    """Return whether a file's `name` ends as that of a picture does."""
    return bool(re.fullmatch(rf".*\.({_PICTURE_EXTENSIONS})", name, re.IGNORECASE))


def _is_media(value: Any) -> bool:
    if isinstance(value, list):
        value = value[0]
    if isinstance(value, Mapping):  # as `datasets` stores a picture or a sound
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str):
        is_file = len(value) < _LONGEST_PATH and _MEDIA_FILE.fullmatch(value)
        return bool(is_file) or value.startswith(("data:image/", "data:video/", "data:audio/"))
    return isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"))
