"""Batches with pictures. A few models can run them as a row; for the others they keep their shape.

In a row the pictures' tokens keep their order, so the pixels need no change. What depends on the batch's shape is the
multimodal RoPE, whose positions are worked out beforehand. A model whose picture tokens also attend forwards, as
Gemma's do, says so only by its mask, which a row does not have.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hf_moe.prepare.sites.row import Row

PICTURE_INPUTS = ("pixel_values", "image_grid_thw")
"""The inputs that a row takes as they are."""
# Nothing tells from outside that a model treats a picture's tokens like any others, so each of these has been tested.
_SERVED_TYPES = ("qwen3_vl_moe", "qwen3_5_moe", "glm4v_moe")
_FOR_POSITIONS = ("input_ids", "attention_mask", "mm_token_type_ids", "image_grid_thw")
_MEDIA_WORDS = ("pixel", "image", "video", "audio", "features", "encoder_outputs")


def has_media(backbone: Any, inputs: Mapping[str, Any]) -> bool:
    """Return whether a backbone's `inputs` hold pictures, videos or sounds, or mark some tokens as theirs."""
    if backbone.config.get_text_config() is backbone.config:
        return False
    given = {name: value for name, value in inputs.items() if value is not None}
    return bool(_media_in(given)) or any(name.endswith("token_type_ids") and given[name].any() for name in given)


def can_share_a_row(backbone: Any, inputs: Mapping[str, Any]) -> bool:
    """Return whether a call that `has_media` computes the same in a row, given `with_pictures_in_row`."""
    given = {name: value for name, value in inputs.items() if value is not None}
    if backbone.config.model_type not in _SERVED_TYPES or _media_in(given) != {*PICTURE_INPUTS}:
        return False
    if not given.keys() >= {*_FOR_POSITIONS} or given.keys() & {"position_ids", "seq_idx"}:
        return False
    mask, types = given["attention_mask"], given["mm_token_type_ids"]
    return mask.shape == types.shape and not types[mask == 0].any()  # The row must hold every picture's tokens.


def with_pictures_in_row(backbone: Any, batch: Mapping[str, Any], row: Row) -> dict[str, Tensor]:
    """Return the inputs of a `row` that differ from those of text, for a `batch` that `can_share_a_row`."""
    # This is quicker on the host, since it reads the values one by one.
    positions, _ = backbone.get_rope_index(**{name: batch[name].cpu() for name in _FOR_POSITIONS})
    ids = row.take(batch["input_ids"])
    return {name: batch[name] for name in PICTURE_INPUTS} | {
        "input_ids": ids.where(row.is_real, 0),  # A filler must not take the place of a picture's token.
        "position_ids": row.take(positions.to(ids.device).permute(1, 2, 0)).permute(2, 0, 1),
    }


def _media_in(given: Mapping[str, Any]) -> set[str]:
    return {name for name in given if any(word in name for word in _MEDIA_WORDS)}
