"""The hooks that turn a backbone's batch into a row, and its results back."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from hf_moe.compat.models import text_tower
from hf_moe.compat.trainer import replaced
from hf_moe.prepare.sites import base_model_of
from hf_moe.prepare.sites.row import LastRow, Row, lay_out
from hf_moe.prepare.unpadding.attention import accept_spans, as_mask, attention_modules
from hf_moe.prepare.unpadding.eligibility import attention_obstacle, structural_obstacle
from hf_moe.prepare.unpadding.pictures import PICTURE_INPUTS, can_share_a_row, has_media, with_pictures_in_row
from hf_moe.prepare.unpadding.reader import Reader, is_left_alone, refuse_gradients_at


def use_unpadding(model: nn.Module, drop_padding: bool | None = None) -> None:
    """Have a prepared `model`, bare or inside a `PeftModel`, run its batches as rows wherever it can.

    `drop_padding=False` leaves padded batches as they are. None keeps the present setting, which at first is True.
    """
    inner: Any = base_model_of(model)
    backbone = inner.base_model
    if backbone is inner or inner.get_output_embeddings() is None or structural_obstacle(text_tower(inner)):
        return
    accept_spans(text_tower(inner))
    if "_unpadder" not in vars(backbone):
        unpadder = vars(backbone)["_unpadder"] = _Unpadder(text_tower(inner))
        for site in backbone.moe_observer.sites:
            site.follow(unpadder.last)
        # The observer of the MoE layers must see the row, so its hooks run between these two.
        backbone.register_forward_pre_hook(unpadder.before_backbone, with_kwargs=True, prepend=True)
        backbone.register_forward_hook(unpadder.after_backbone, always_call=True)
    if drop_padding is not None:
        backbone._unpadder.reader.is_allowed = drop_padding
    watch_labels(inner)
    watch_labels(model)


def watch_trainer(trainer: Any) -> None:
    """Let the backbone of a Trainer's model know that Trainer's loss, and see the labels that it passes."""
    if (unpadder := _unpadder_of(trainer.model)) is not None:
        unpadder.reader.meet(trainer)
        watch_labels(trainer.model)


def drops_padding(model: nn.Module) -> bool:
    """Return whether `model` has been prepared to run its batches as rows, and still can."""
    return _unpadder_of(model) is not None and attention_obstacle(text_tower(model)) is None


def skips_padding(model: nn.Module) -> bool:
    """Return whether `model` runs its batches as rows, and the user has not asked it to keep their padding."""
    unpadder = _unpadder_of(model)
    return unpadder is not None and unpadder.reader.is_allowed and drops_padding(model)


def watch_labels(model: nn.Module) -> None:
    """Let the backbone inside `model` see the labels with which `model` is called.

    PEFT calls the model inside it without that model's hooks, so each wrapper has to be watched by itself.
    """
    if (unpadder := _unpadder_of(model)) is not None and not vars(model).get("_labels_are_watched"):
        vars(model)["_labels_are_watched"] = True
        model.register_forward_pre_hook(unpadder.reader.note_labels, with_kwargs=True)
        model.register_forward_hook(unpadder.reader.forget_labels, always_call=True)


def _unpadder_of(model: nn.Module) -> "_Unpadder | None":
    inner = base_model_of(model)
    return None if inner is None else vars(inner.base_model).get("_unpadder")


class _Unpadder:
    """The state of one backbone's call. It refers to no module, so that `del model` frees the model at once."""

    def __init__(self, decoder: PreTrainedModel) -> None:
        self._has_sinks = any(hasattr(module, "sinks") for module in attention_modules(decoder))
        windows = (vars(module).get("sliding_window") for module in attention_modules(decoder))
        self._shortest_window = min(filter(None, windows), default=math.inf)
        self.reader = Reader()
        self.last = LastRow()
        self._undo = ExitStack()

    def before_backbone(self, backbone: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        if is_left_alone(backbone):
            return None
        inputs = dict(zip(backbone.moe_observer.arguments, args, strict=False)) | kwargs
        row = self.last.row = backbone.moe_observer.row = self._plan(backbone, inputs)
        if row is None:
            return None
        # The Trainer's NEFTune divides its noise by the root of the length that it sees, which was the batch's.
        if alpha := vars(embeddings := backbone.get_input_embeddings()).get("neftune_noise_alpha"):
            rescaled = alpha * math.sqrt(len(row.source) / row.batch_shape[1])
            self._undo.enter_context(replaced(embeddings, "neftune_noise_alpha", rescaled))
        of_pictures = with_pictures_in_row(backbone, inputs, row) if has_media(backbone, inputs) else {}
        positions = inputs.get("position_ids")
        if positions is None:
            positions = torch.arange(row.batch_shape[1], device=row.source.device)
        inputs["position_ids"] = positions.expand(row.batch_shape)
        inputs |= {name: row.take(value) for name, value in inputs.items() if _is_per_token(value, row.batch_shape)}
        inputs |= of_pictures
        return (), inputs | {"attention_mask": as_mask(row.spans), "seq_idx": row.examples[None], "use_cache": False}

    def after_backbone(self, backbone: Any, _args: tuple, output: Any) -> Any:
        if is_left_alone(backbone) or (row := backbone.moe_observer.row) is None:
            return None
        backbone.moe_observer.row = None
        self._undo.close()
        if output is None:  # The backbone has raised.
            return None
        is_checked = row.real_tokens < row.batch_shape.numel() and not self.reader.is_known and torch.is_grad_enabled()
        is_padding = ~row.put_back(row.is_real) if is_checked else None
        if isinstance(output, tuple):
            return tuple(_in_batch_shape(value, row, is_padding) for value in output)
        for name, value in list(output.items()):
            output[name] = _in_batch_shape(value, row, is_padding)
        return output

    def _plan(self, backbone: Any, inputs: Mapping[str, Any]) -> Row | None:
        """Return the row for a call with these `inputs`, or None if the call gains nothing by one or would change."""
        tokens: Any = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        mask, positions, examples = (inputs.get(name) for name in ("attention_mask", "position_ids", "seq_idx"))
        describes_examples = any(value is not None for value in (mask, positions, examples))
        needs_our_attention = tokens is not None and tokens.is_cuda and self._attends_slowly(backbone, tokens)
        if not (describes_examples or needs_our_attention) or not self._is_plain_call(backbone, inputs, tokens):
            return None

        shape = tokens.shape[:2]
        is_real = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu().bool()
        opens = is_real & ~functional.pad(is_real, (1, -1))
        if opens.sum(1).max() != 1:  # Closing a gap in an example would shift a sliding window or a convolution.
            return None
        # A caller that numbers its examples relies on the row to keep them apart, and reads no padding.
        if examples is None and not is_real.all() and not self.reader.reads_only(is_real):
            return None
        if examples is not None:
            opens[:, 1:] |= examples.cpu().diff() != 0
        elif mask is None and positions is not None:  # Transformers too reads a jump in them as a border.
            opens[:, 1:] |= positions.cpu().diff() != 1

        # Compiled blocks take every batch as a row, since each other form of batch would cost a compilation.
        blocks = backbone.moe_observer.blocks
        rounds = blocks.is_compiled and backbone.training and describes_examples
        if not (rounds or needs_our_attention or not is_real.all() or opens[:, 1:].any()):
            return None
        round_up = partial(blocks.row_length, width=backbone.config.get_text_config().hidden_size) if rounds else int
        return lay_out(is_real, opens, round_up, tokens.device)

    def _attends_slowly(self, backbone: Any, tokens: Tensor) -> bool:
        """Return whether Transformers would attend eagerly, as with sinks, or to all pairs under a window's mask."""
        if self._has_sinks or tokens.ndim < 2 or tokens.shape[1] <= self._shortest_window:
            return self._has_sinks
        return torch.is_autocast_enabled("cuda") or backbone.dtype.itemsize == 2  # Ours is fast on tensor cores alone.

    def _is_plain_call(self, backbone: Any, inputs: Mapping[str, Any], tokens: Tensor | None) -> bool:
        """Return whether a call has only inputs that `Row.take` can map, and asks for no cache or attention weights."""
        decoder = text_tower(backbone)
        if tokens is None or tokens.ndim < 2 or inputs.get("past_key_values") is not None:
            return False
        if attention_obstacle(decoder) or inputs.get("output_attentions") or decoder.config.output_attentions:
            return False
        if (use_cache := inputs.get("use_cache")) is None:  # The config's default does not apply to training.
            is_training_batch = (backbone.training and self.reader.has_labels) or inputs.get("seq_idx") is not None
            use_cache = getattr(decoder.config, "use_cache", False) and not is_training_batch
        shape = tokens.shape[:2]
        for name, value in inputs.items():
            if name in ("attention_mask", "position_ids", "seq_idx") and value is not None:
                shapes = [shape, (1, shape[1])] if name == "position_ids" else [shape]
                if not isinstance(value, Tensor) or value.shape not in shapes:
                    return False
            elif _is_unmapped(value, shape) and name not in PICTURE_INPUTS:
                return False
        return not use_cache and (not has_media(backbone, inputs) or can_share_a_row(backbone, inputs))


def _is_per_token(value: object, batch_shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == batch_shape


def _is_unmapped(value: object, batch_shape: torch.Size) -> bool:
    """Return whether `value` may depend on the batch's shape in a way that `Row.take` does not know."""
    return isinstance(value, Tensor) and value.numel() > 1 and not _is_per_token(value, batch_shape)


def _in_batch_shape(value: Any, row: Row, is_padding: Tensor | None) -> Any:
    """Restore one of the backbone's outputs: hidden states (1, T, H), router logits (T, E), or a tuple of either.

    If `is_padding` (B * L,) is given, a gradient at those positions is refused.
    """
    if isinstance(value, tuple):
        return tuple(_in_batch_shape(member, row, is_padding) for member in value)
    if not isinstance(value, Tensor):
        return value
    if value.ndim > 2 and value.shape[:2] == (1, len(row.source)):
        states = row.put_back(value[0])
        if is_padding is not None:
            refuse_gradients_at(is_padding, states)
        return states.unflatten(0, row.batch_shape)
    return row.put_back(value) if value.shape[:1] == row.source.shape else value
