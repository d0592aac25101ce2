"""Find the file of each picture, and check that it can be read, before any training depends on it."""

import hashlib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import datasets
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.utils import httpx
from PIL import Image

from hf_moe.data.pictures.decoding import decode_picture
from hf_moe.data.records import AnyRecord, Chat, LeftOut, Picture, texts_in

THREADS = 8  # Pillow decodes without holding the interpreter's lock.
MOST_FETCHED_BYTES = 2**26
_FETCH_SECONDS = 30
_RECORDS_AT_ONCE = 64
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)


def open_pictures(
    records: Iterable[AnyRecord | LeftOut], folder: Path | None, fetches: bool
) -> Iterator[AnyRecord | LeftOut]:
    """Pass `records` on, with each picture as `open_picture` returns it. An error names the picture's row."""
    records = iter(records)
    with ThreadPoolExecutor(THREADS) as pool:
        while batch := list(itertools.islice(records, _RECORDS_AT_ONCE)):
            texts = (text for record in batch if not isinstance(record, LeftOut) for text in texts_in(record))
            messages = [
                (chat.where, message)
                for chat in texts
                if isinstance(chat, Chat)
                for message in chat.messages
                if "pictures" in message
            ]
            named = dict.fromkeys(picture for _, message in messages for picture in message["pictures"])
            opened = {picture: pool.submit(open_picture, picture.source, folder, fetches) for picture in named}
            for where, message in messages:
                try:
                    message["pictures"] = tuple(opened[picture].result() for picture in message["pictures"])
                except ValueError as error:
                    pool.shutdown(cancel_futures=True)
                    raise ValueError(f"{where}: {error}") from None
            yield from batch


def open_picture(source: str | bytes, folder: Path | None, fetches: bool) -> Picture:
    """Decode a picture once, and return it with its size, its digest, and its absolute path or its bytes.

    Args:
        source: Its path, its URL or its bytes.
        folder: What a path is relative to. It is None for a data set on the Hub, which may name only its own files.
        fetches: Whether a URL is fetched, or else refused.
    """
    name = "that the row holds" if isinstance(source, bytes) else repr(source[:200])
    try:
        if isinstance(source, str):
            is_url = (url := _URL.match(source)) and url[1].lower() != "file"
            source = _fetch(source, fetches) if is_url else str(_find(source, folder))
        content = _content_of(source)
        return Picture(source, _digest(content), decode_picture(content).size)
    except ValueError as error:
        raise ValueError(f"the picture {name} {error}") from None


def read_pixels(picture: Picture) -> Image.Image:
    """Return the pixels of a `picture` that has been opened, unless its file is no longer the same."""
    try:
        if _digest(content := _content_of(picture.source)) != picture.digest:
            raise ValueError("has changed since the run began. Restore it, and repeat the command.")
    except ValueError as error:
        raise ValueError(f"the picture {picture.source!r} {error}") from None
    return decode_picture(content)


def stamp_of(paths: Iterable[str]) -> str:
    """Return a digest that changes when any of these files is written, replaced or removed. None of them is read."""
    states = (os.stat(path) if os.path.exists(path) else None for path in paths)
    return _digest(repr([state and (state.st_size, state.st_ctime_ns) for state in states]).encode())


def _find(name: str, folder: Path | None) -> Path:
    name = url2pathname(urlsplit(name).path) if _URL.match(name) else os.path.expanduser(name)
    if folder is None:
        caches = (os.path.abspath(cache) for cache in (HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE))
        if not any(map(Path(os.path.abspath(name)).is_relative_to, caches)):
            raise ValueError("is no file of this data set on the Hub. Download the data, and give its file's path.")
    # Data that was made on Windows has backslashes, and macOS stores accents apart from their letters.
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = [Path(folder or "", spelling).absolute() for spelling in spellings]
    if found := next(filter(os.path.isfile, paths), None):
        return found
    raise ValueError(f"is missing: there is no file {str(paths[0])!r:.300}. Mend its path, or remove it.")


def _fetch(url: str, is_allowed: bool) -> bytes:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("is at a kind of URL that cannot be fetched. Download it, and give its path.")
    if not is_allowed:
        raise ValueError("is a URL, which is not fetched unasked. Set dataset_fetch_images, or give a file's path.")
    content = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_FETCH_SECONDS) as response:
            if not response.is_success:
                raise ValueError(f"could not be fetched: the server answered {response.status_code}. Mend its URL.")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MOST_FETCHED_BYTES:
                    raise ValueError(f"is over {MOST_FETCHED_BYTES:,} bytes long. Download it, and give its path.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ValueError(f"could not be fetched ({error!r}). Try again, or mend its URL.") from None
    return bytes(content)


def _content_of(source: str | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}. Restore it.") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
