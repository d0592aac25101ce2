"""Batches with pictures. A few models can run them as a row; for the others they keep their shape.

In a row the pictures' tokens keep their order, so the pixels need no change. What depends on the batch's shape is the
multimodal RoPE, whose positions are worked out beforehand. A model whose picture tokens also attend forwards, as
Gemma's do, says so only by its mask, which a row does not have.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hf_moe.prepare.sites.row import Row

PICTURE_INPUTS = ("pixel_values", "image_grid_thw")
"""The inputs that a row takes as they are."""
TOKEN_TYPES = "mm_token_type_ids"
"""The input that marks the pictures' tokens."""
# Nothing tells from outside that a model treats a picture's tokens like any others, so each of these has been tested.
_SERVED_TYPES = ("qwen3_vl_moe", "qwen3_5_moe", "glm4v_moe")
_MEDIA_WORDS = ("pixel", "image", "video", "audio", "features", "encoder_outputs")


def has_media(backbone: Any, inputs: Mapping[str, Any]) -> bool:
    """Return whether a backbone's `inputs` hold pictures, videos or sounds, or mark some tokens as theirs."""
    if backbone.config.get_text_config() is backbone.config:
        return False
    given = {name: value for name, value in inputs.items() if value is not None}
    return bool(_media_in(given)) or any(name.endswith("token_type_ids") and given[name].any() for name in given)


def picture_obstacle(model: Any) -> str | None:
    """Return why examples with pictures cannot share a row in `model`, as a clause for a message, or None."""
    return None if model.config.model_type in _SERVED_TYPES else "its pictures need the batch's shape"


def can_share_a_row(backbone: Any, inputs: Mapping[str, Any]) -> bool:
    """Return whether a call that `has_media` computes the same in a row, given `with_pictures_in_row`."""
    given = {name: value for name, value in inputs.items() if value is not None}
    if picture_obstacle(backbone) or _media_in(given) != {*PICTURE_INPUTS}:
        return False
    if not given.keys() >= {"input_ids", TOKEN_TYPES} or "position_ids" in given:
        return False
    # The row must hold the tokens of every picture.
    return "attention_mask" not in given or not given[TOKEN_TYPES][given["attention_mask"] == 0].any()


def with_pictures_in_row(backbone: Any, batch: Mapping[str, Any], row: Row) -> dict[str, Tensor]:
    """Return the inputs of a `row` that differ from those of text, for a `batch` that `can_share_a_row`."""
    ids, lengths = row.take(batch["input_ids"]), row.examples[: row.real_tokens].cpu().bincount().tolist()

    def by_example(values: Tensor) -> Tensor:
        return pad_sequence(list(values[0, : row.real_tokens].cpu().split(lengths)), batch_first=True)

    # This is quicker on the host, since it reads the values one by one.
    is_real, types = by_example(row.is_real[None]), by_example(row.take(batch[TOKEN_TYPES]))
    grids = batch["image_grid_thw"].cpu()
    positions, _ = backbone.get_rope_index(by_example(ids), types, image_grid_thw=grids, attention_mask=is_real)
    positions = functional.pad(positions[:, is_real], (0, ids.shape[1] - row.real_tokens))
    return {name: batch[name] for name in PICTURE_INPUTS} | {
        "input_ids": ids.where(row.is_real, 0),  # A filler must not take the place of a picture's token.
        "position_ids": positions[:, None].to(ids.device),
    }


def _media_in(given: Mapping[str, Any]) -> set[str]:
    return {name for name in given if any(word in name for word in _MEDIA_WORDS)}
