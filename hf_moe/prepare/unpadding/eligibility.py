"""Which models compute the same for an example in a shared row as they do for that example alone."""

import inspect
from collections.abc import Iterator
from functools import cache

from torch import nn
from transformers import PreTrainedModel

from hf_moe.compat.models import attention_implementation, supports_attention, text_tower
from hf_moe.prepare.mixers import is_fast_mixer, restarts_at_borders
from hf_moe.prepare.sites import find_moe
from hf_moe.prepare.unpadding.attention import attention_modules


def unpadding_obstacle(model: nn.Module) -> str | None:
    """Return why the examples of `model` cannot share a row, as a clause for a message, or None if they can."""
    decoder = text_tower(model)
    return attention_obstacle(decoder) or structural_obstacle(decoder)


def attention_obstacle(decoder: PreTrainedModel) -> str | None:
    """Return an obstacle if the user has chosen an attention. hf_moe stands in only for Transformers' default."""
    usual = "sdpa" if supports_attention(decoder, "sdpa") else "eager"
    if (implementation := attention_implementation(decoder.config)) != usual:
        return f"attn_implementation is {implementation!r}, and not the default {usual!r}"
    return None


def structural_obstacle(decoder: PreTrainedModel) -> str | None:
    """Return the first obstacle among those that lie in the architecture, and so never change."""
    return next(_structural_obstacles(decoder), None)


def _structural_obstacles(decoder: PreTrainedModel) -> Iterator[str]:
    config, attention = decoder.config, attention_modules(decoder)
    # A model that runs on FlashAttention states its window and its sinks as arguments, and never reads the mask.
    # Hybrids do not declare that they hand their inputs on to the blocks, but those that have our mixers all do.
    hands_inputs_on = decoder.is_backend_compatible() or any(map(is_fast_mixer, decoder.modules()))
    if not (hands_inputs_on and supports_attention(decoder, "flash_attention") and attention):
        yield "its attention needs a mask of every pair of tokens"
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and not all(map(_states_window, map(type, attention))):
        yield "its sliding window is stated only by its mask"
    if not (getattr(config, "is_causal", True) and all(module.is_causal for module in attention)):
        yield "its attention is not causal"
    if getattr(config, "attn_logit_softcapping", None):
        yield "its attention caps its logits"
    if getattr(config, "attention_chunk_size", None):
        yield "it attends within chunks"
    if not restarts_at_borders(decoder):
        yield "it has recurrent or convolutional layers that do not restart at each example"
    if any(is_fast_mixer(module) and _has_biased_projection(module) for module in decoder.modules()):
        yield "the biases of its mixers carry left padding into the first tokens"
    if any(map(_depends_on_length, decoder.modules())):
        yield "its rotary embedding depends on the longest example of a batch"
    for site in find_moe(decoder):
        router = getattr(site.module, "active_router", site.router)
        if getattr(router, "capacity_factor", None) or getattr(router, "eval_capacity_factor", None):
            yield "its experts have a capacity for each batch"


@cache
def _states_window(attention: type[nn.Module]) -> bool:
    """Some classes break that contract, as Qwen2-MoE's does, and nothing but their source shows it."""
    return "sliding_window=" in inspect.getsource(attention.forward)


def _has_biased_projection(mixer: nn.Module) -> bool:
    return any(isinstance(part, nn.Linear) and part.bias is not None for part in mixer.modules())


def _depends_on_length(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", ())
    return bool({"dynamic", "longrope"} & {*(kinds.values() if isinstance(kinds, dict) else [kinds])})
