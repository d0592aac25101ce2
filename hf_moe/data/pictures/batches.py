"""How a row stores its pictures, and how they join its batch."""

import io
from collections.abc import Callable
from typing import Any

import datasets
import torch
from PIL import Image
from torch import Tensor, distributed
from torch.nn import functional

from hf_moe.data.pictures.opening import open_picture
from hf_moe.data.pictures.vision import Vision
from hf_moe.data.records import Picture
from hf_moe.data.tokens import IGNORED, PlacedPicture

Collator = Callable[[list[dict[str, Any]]], dict[str, Any]]

STORED_PICTURES = datasets.List(
    {
        **dict.fromkeys(("path", "digest"), datasets.Value("string")),
        **dict.fromkeys(("width", "height", "start"), datasets.Value("int32")),
        "content": datasets.Value("large_binary"),
    }
)
"""The column `pictures` of a row. Each has a `path` or its `content`, and its tokens begin at `start`."""
_BLANK_SIZE = 64, 64


def store_picture(placed: PlacedPicture) -> dict[str, Any]:
    """Return a picture as a row stores it."""
    picture = placed.picture
    path, content = (picture.source, None) if isinstance(picture.source, str) else (None, picture.source)
    fields = {"path": path, "content": content, "digest": picture.digest, "start": placed.start}
    return fields | dict(zip(("width", "height"), picture.size, strict=True))


def stored_pictures(row: dict[str, Any], within: int | None = None) -> list[Picture]:
    """Return the pictures of a stored `row`, or only those `within` so many of its first tokens."""
    return [
        Picture(stored["path"] or stored["content"], stored["digest"], (stored["width"], stored["height"]))
        for stored in row.get("pictures", ())
        if within is None or stored["start"] < within
    ]


class PictureCollator:
    """Adds the rows' pictures to the batches of `collate`, which pads on the right.

    That may give a row several sequences, as it does for a pair of answers: each row's first, then each row's second.
    """

    def __init__(self, collate: Collator, vision: Vision) -> None:
        self._collate, self._vision = collate, vision
        # Ranks exchange the vision tower's weights or gradients, so each must run it in every pass, or the others wait.
        self._always_runs_tower = distributed.is_initialized() and distributed.get_world_size() > 1

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch, pictures = self._collate(rows), [stored_pictures(row) for row in rows]
        if self._always_runs_tower and not any(pictures):
            return self._with_blank_picture(batch)
        return batch | self._vision.inputs(batch["input_ids"], pictures * (len(batch["input_ids"]) // len(rows)))

    def _with_blank_picture(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Put a picture into new padding at the end of the first row, where no token and no loss reads it."""
        Image.new("RGB", _BLANK_SIZE, "white").save(file := io.BytesIO(), "PNG")
        blank = open_picture(file.getvalue(), folder=None, fetches=False)
        ids = torch.tensor(self._vision.token_ids(blank))
        batch = {
            name: functional.pad(values, (0, len(ids)), value=IGNORED if name == "labels" else 0)
            for name, values in batch.items()
        }
        batch["input_ids"][0, -len(ids) :] = ids
        return batch | self._vision.inputs(batch["input_ids"], [[blank]])
