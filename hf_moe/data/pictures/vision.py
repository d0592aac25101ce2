"""`Vision` is a model's processor, as the data needs it: it turns pictures into tokens, and into tensors."""

import math
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_moe.data.chats.template import Span
from hf_moe.data.pictures.opening import THREADS, read_pixels
from hf_moe.data.records import Picture, Record, pictures_in

Size = tuple[int, int]
_REPEATED_TOKEN = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])\1{3,}")


class Rendered(NamedTuple):
    """A record's text with the tokens of its pictures written out, the spans to learn, and the span of each picture."""

    text: str
    learned: list[Span]
    pictures: list[Span]


class Vision:
    """Makes of pictures what a model's `processor` does. Those of over `max_pixels` are scaled down first."""

    def __init__(self, processor: Any, max_pixels: int | None = None) -> None:
        self.processor, self._max_pixels = processor, max_pixels
        self._placeholder = str(processor.image_token)
        self._texts: dict[Size, str] = {}
        processor.tokenizer(
            ""
        )  # This turns off any padding that it was saved with, which threads could not do at once.

    @property
    def version(self) -> Any:
        """A value that changes when the tokens of a picture could."""
        settings = {name: value for name, value in vars(self.processor).items() if isinstance(value, str | int | float)}
        return type(self.processor).__name__, settings, self.processor.image_processor.to_json_string()

    def lend_template(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Give `tokenizer` the processor's chat template, if its own knows no pictures. Older models have two."""
        if self.processor.chat_template and "image" not in str(tokenizer.chat_template):
            tokenizer.chat_template = self.processor.chat_template

    def expand(self, record: Record, text: str, learned: list[Span]) -> Rendered:
        """Replace the one token that stands for each picture in the `text` of `record` by all of its tokens."""
        pictures, where = pictures_in(record), getattr(record, "where", f"the text {text[:40]!r}")
        for token in map(str, self.processor.all_special_multimodal_tokens):
            if text.count(token) > len(pictures) * (token == self._placeholder):
                raise ValueError(f"{where}: the text holds {token}, which the model keeps for its media. Remove it.")
        expanded, *pieces = text.split(self._placeholder)
        if len(pieces) < len(pictures):
            raise ValueError(
                f"{where}: the chat template leaves out a picture. Put it in a user's turn, or set chat_template_path "
                f"to a template that writes {self._placeholder} for it."
            )
        spans = []
        for picture, piece in zip(pictures, pieces, strict=True):
            start, tokens = len(expanded), self._text_of(picture.size, where)
            expanded += tokens + piece
            spans.append((start, start + len(tokens)))
            shift = len(tokens) - len(self._placeholder)
            learned = [(first + shift, stop + shift) if first > start else (first, stop) for first, stop in learned]
        return Rendered(expanded, learned, spans)

    def inputs(self, input_ids: Tensor, pictures: Sequence[Sequence[Picture]]) -> dict[str, Tensor]:
        """Return what a model needs beside `input_ids` (B, L), whose rows hold the tokens of these `pictures`."""
        rows = [tuple(row) for row in pictures if row]
        if not rows:
            return {}
        with ThreadPoolExecutor(THREADS) as pool:  # The device waits meanwhile.
            pending = {row: pool.submit(self._process, map(self._pixels_of, row)) for row in dict.fromkeys(rows)}
            outputs = [pending[row].result() for row in rows]

        shown, inputs = torch.cat([output["input_ids"] for output in outputs], dim=1), {}
        for name in outputs[0].keys() - {"input_ids", "attention_mask"}:
            parts = [output[name] for output in outputs]
            is_per_token = name.endswith("token_type_ids")
            inputs[name] = _token_types(input_ids, shown, torch.cat(parts, dim=1)) if is_per_token else _stack(parts)
        return inputs

    def token_ids(self, picture: Picture) -> list[int]:
        """Return the tokens that stand for `picture`."""
        return self.processor.tokenizer.encode(self._text_of(picture.size), add_special_tokens=False)

    @staticmethod
    def abridge(text: str) -> str:
        """Return `text` with each run of a picture's tokens as one token and their number."""
        return _REPEATED_TOKEN.sub(lambda run: f"[{len(run[0]) // len(run[1]):,} × {run[1]}]", text)

    def _text_of(self, size: Size, where: str = "") -> str:
        """Return the tokens of a picture of this `size`, as text. They do not depend on what it shows."""
        if (scaled := self._scaled(size)) not in self._texts:
            try:
                ids = self._process([Image.new("RGB", scaled)])["input_ids"][0]
            except (ValueError, ZeroDivisionError) as error:
                raise ValueError(
                    f"{where}: the model's processor refuses a picture of {size[0]:,} × {size[1]:,} pixels ({error}). "
                    "Crop or pad it.".removeprefix(": ")
                ) from None
            self._texts[scaled] = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return self._texts[scaled]

    def _process(self, pixels: Iterable[Image.Image]) -> dict[str, Tensor]:
        """Return the processor's output for a text of nothing but these pictures."""
        row, options = list(pixels), {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        return dict(self.processor(images=[row], text=[self._placeholder * len(row)], **options))

    def _pixels_of(self, picture: Picture) -> Image.Image:
        return read_pixels(picture).resize(self._scaled(picture.size), Image.Resampling.BICUBIC)

    def _scaled(self, size: Size) -> Size:
        width, height = size
        factor = min(math.sqrt(self._max_pixels / (width * height)), 1) if self._max_pixels else 1
        return max(int(width * factor), 1), max(int(height * factor), 1)


def _token_types(input_ids: Tensor, shown: Tensor, types_of_shown: Tensor) -> Tensor:
    """Return the type of each of the `input_ids`: that which a processor gave it among the pictures' tokens, or 0."""
    types = torch.zeros_like(input_ids)
    for kind in types_of_shown.unique():
        types[torch.isin(input_ids, shown[types_of_shown == kind].unique())] = kind
    return types


def _stack(parts: Sequence[Tensor]) -> Tensor:
    """Join the rows' `parts` along their first axis. The other axes are padded with zeros, as processors do it."""
    largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    lengths = [len(part) for part in parts]
    stacked = parts[0].new_zeros(sum(lengths), *largest)
    for place, part in zip(stacked.split(lengths), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return stacked
