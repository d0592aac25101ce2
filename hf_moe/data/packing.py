"""Packs examples into rows and batches, in which no example sees another."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

from hf_moe.compat.models import text_tower
from hf_moe.data.pictures.batches import store_picture
from hf_moe.data.records import Document
from hf_moe.data.tokens import IGNORED, Tokenized
from hf_moe.prepare.unpadding import drops_padding
from hf_moe.surgery.converted.configuration import dense_type

Row = dict[str, list[Any]]
COLUMNS = ("input_ids", "labels", "position_ids")
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_FLASH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def pack(examples: Iterable[Tokenized], row_length: int, packing: bool | None) -> Iterator[Row]:
    """Lay examples out in rows of up to `row_length` tokens. In a row, each example's positions count from 0.

    A document flows on into the next row. A completion or a chat is never parted from its prompt: it starts a new row
    if it does not fit, which is as long as it must be. Examples share a row if `packing`; by default documents do.
    A chat with pictures shares none.
    """
    ids: list[int] = []
    labels: list[int] = []
    opens: list[bool] = []

    def take(count: int, length: int = row_length) -> Iterator[Row]:
        for start in range(0, count, length):
            row = _row(*(column[start : start + length] for column in (ids, labels, opens)))
            if count_learned(row):
                yield row
        del ids[:count], labels[:count], opens[:count]

    for record, new_ids, new_labels, pictures in examples:
        if pictures:
            yield from take(len(ids))
            row = _row(new_ids, new_labels, [index == 0 for index in range(len(new_ids))])
            yield from [row | {"pictures": list(map(store_picture, pictures))}] * bool(count_learned(row))
            continue
        flows = isinstance(record, Document)
        shares = flows if packing is None else packing
        if not flows and (not shares or len(ids) + len(new_ids) > row_length):
            yield from take(len(ids))
        ids += new_ids
        labels += new_labels
        opens += [index == 0 and getattr(record, "starts", True) for index in range(len(new_ids))]
        if not flows and len(ids) > row_length:
            yield from take(len(ids), length=len(ids))
        keeps_rest = shares or not getattr(record, "ends", True)
        yield from take(len(ids) - len(ids) % row_length if keeps_rest else len(ids))
    yield from take(len(ids))


def _row(ids: list[Any], labels: list[Any], opens: list[Any]) -> Row:
    positions, position = [], -1
    for is_first in opens:
        positions.append(position := 0 if is_first else position + 1)
    # Nothing of its own predicts an example's first token.
    labels = [label if position else IGNORED for label, position in zip(labels, positions, strict=True)]
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


def count_learned(row: Row) -> int:
    """Return how many tokens of `row` the loss covers."""
    return len(row["labels"]) - row["labels"].count(IGNORED)


def is_packed(row: Row) -> bool:
    """Return whether `row` holds several examples."""
    return row["position_ids"].count(0) > 1


def collate(rows: list[Row], apart: bool = False) -> dict[str, Tensor]:
    """Pad `rows` on the right. The mask hides the padding, so the tokenizer needs no token for it.

    With `apart`, a batch that has packed rows also gets each token's position and the number of its example, which
    are for a model that `keep_apart` has readied.
    """

    def padded(column: str, value: int = 0) -> Tensor:
        # NumPy reads a list several times as fast as torch does.
        values = [torch.from_numpy(np.array(row[column], dtype=np.int64)) for row in rows]
        return pad_sequence(values, batch_first=True, padding_value=value)

    ids = padded("input_ids")
    mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row["input_ids"])] for row in rows])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": padded("labels", IGNORED)}
    if not (apart and any(map(is_packed, rows))):
        return batch
    positions = torch.where(mask, padded("position_ids"), (~mask).cumsum(1) - 1)  # padding is one more example
    return batch | {"position_ids": positions, "seq_idx": (positions == 0).cumsum(1).int() - 1}


def keep_apart(model: PreTrainedModel) -> str | None:
    """Have `model` keep packed examples from seeing each other, or return why it cannot.

    A prepared model does that itself as it drops its padding. Masks serve wherever it does not.
    """
    backbone = text_tower(model)
    obstacle = _masking_obstacle(backbone)
    if obstacle is None or drops_padding(model):
        backbone.register_forward_pre_hook(partial(_mask_examples, obstacle), with_kwargs=True)
        return None
    return obstacle


def _masking_obstacle(backbone: PreTrainedModel) -> str | None:
    mixers = set(getattr(backbone.config, "layer_types", None) or ()) - _MASKED_LAYERS
    mixers |= {"convolution" for module in backbone.modules() if isinstance(module, nn.Conv1d)}
    if mixers:
        return f"{dense_type(backbone.config)} has layers that no attention mask stops ({', '.join(sorted(mixers))})"
    if not backbone.is_backend_compatible():  # Such a model may drop the positions or `seq_idx` without a word.
        return f"{dense_type(backbone.config)} does not hand further inputs on to its attention"
    return None


def _mask_examples(
    obstacle: str | None, backbone: PreTrainedModel, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """Hand the backbone finished masks for a packed batch that still has its padding mask.

    Transformers finds packed examples by their positions, but only in some models, and only without a padding mask,
    which the balance loss needs.
    """
    if getattr(kwargs.get("attention_mask"), "ndim", None) != 2 or kwargs.pop("seq_idx", None) is None:
        return args, kwargs
    if obstacle:
        raise ValueError(
            f"Packed examples would see each other under torch_compile or DataParallel, since {obstacle}. "
            "Use compile and `accelerate launch` instead, or set packing: false."
        )
    positions = kwargs["position_ids"]
    like_hidden = torch.empty(*positions.shape, 0, dtype=backbone.dtype, device=positions.device)
    masks = create_masks_for_generate(backbone.config, like_hidden, None, None, positions)
    if any(mask is None for mask in (masks.values() if isinstance(masks, dict) else [masks])):
        # FlashAttention takes the examples' borders instead, and finds them by itself only in a batch of one row.
        borders, longest = prepare_fa_kwargs_from_position_ids(positions)
        kwargs |= dict(zip(_FLASH_ARGUMENTS, (*borders, *longest), strict=True))
    return args, kwargs | {"attention_mask": masks, "use_cache": False}
