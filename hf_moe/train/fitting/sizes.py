"""The sizes of a model that decide its memory and its time. They are read off its outline, which has no values."""

import importlib.util
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from hf_moe.nn.projections import weight_names, weight_of
from hf_moe.prepare.quantization import quantized_bytes
from hf_moe.prepare.quantization.modules import expert_weights
from hf_moe.prepare.sites import Site, base_model_of, find_moe

_BYTES_OF_A_4_BIT_WEIGHT = 1 / 2 + 4 / 64  # bitsandbytes' NF4 has a float32 scale for 64 weights.
_USUAL_HEAD_WIDTH = 64


class Routed(NamedTuple):
    """The routed experts of one block. `wide` is the width of the up-projection's output, which is I or 2I."""

    count: int  # type: ignore[assignment]  # hides tuple.count
    top_k: int
    hidden: int
    wide: int
    inner: int

    @classmethod
    def of(cls, site: Site) -> Self:
        experts: Any = getattr(site.experts, "base", site.experts)  # Low-rank experts share a dense MLP.
        up, down = (weight_of(experts, name).shape for name in weight_names(experts))
        return cls(site.num_experts, site.top_k or 1, down[-2], up[-2], down[-1])

    @property
    def weights_of_one(self) -> int:
        return self.hidden * (self.wide + self.inner)


class Block(NamedTuple):
    """One decoder block.

    Attributes:
        routed: Its routed experts. A dense block has none.
        outputs: The summed widths of the outputs of its other linear layers.
        dense_weights: How many weights those layers have.
        nbytes: The bytes of its weights, but for frozen experts.
        cached_values: How many keys and values `generate` keeps of it for a token.
    """

    routed: Routed | None
    outputs: int
    dense_weights: int
    nbytes: int
    cached_values: int

    @property
    def weights(self) -> int:
        """The number of weights in its matrix products."""
        return self.dense_weights + (self.routed.count * self.routed.weights_of_one if self.routed else 0)

    @property
    def active_weights(self) -> int:
        """The number of those that one token uses."""
        return self.dense_weights + (self.routed.top_k * self.routed.weights_of_one if self.routed else 0)


@dataclass(frozen=True, eq=False)
class ModelSizes:
    """The sizes of one model.

    Attributes:
        blocks: The decoder blocks of its language model.
        hidden: H.
        vocabulary: The number of logits for a token.
        itemsize: The bytes of one of its plain weights, and so of a value between its blocks.
        nbytes: The bytes of all its weights, as they are stored.
        shrinkage: How many more they take as they load, since linear layers are quantized only afterwards.
        expert_layers: The bytes of each layer's stacked experts.
        expert_format: Their format, if they are quantized.
        trained_weights: How many of its weights train.
        trained_bytes: Their bytes.
        trained_in_experts: The most of them that the routed experts of one block hold, not counting an adapter's.
        trains_head: Whether its language head is among them.
        attention_heads: The number of query heads in a block.
    """

    blocks: list[Block]
    hidden: int
    vocabulary: int
    itemsize: int
    nbytes: int
    shrinkage: int
    expert_layers: list[int]
    expert_format: str | None
    trained_weights: int
    trained_bytes: int
    trained_in_experts: int
    trains_head: bool
    attention_heads: int

    @cached_property
    def kinds_of_block(self) -> Counter[Block]:
        """How many of the blocks there are of each size."""
        return Counter(self.blocks)

    @property
    def largest_block(self) -> int:
        """The `nbytes` of the block that has the most."""
        return max(block.nbytes for block in self.kinds_of_block)

    @classmethod
    def of(cls, outline: Any, expert_format: str | None = None, in_4_bits: bool = False) -> Self:
        """Measure the `outline` of a model that is to have its experts, and perhaps its other layers, quantized."""
        model: Any = base_model_of(outline)
        sites, config = find_moe(model), model.config.get_text_config()
        stored = {weight: weight.nbytes for weight in outline.parameters()}
        layers: dict[nn.Module, int] = {}
        frozen_experts = set()
        for weight in expert_weights(model):
            parameter = getattr(weight.module, weight.name)
            if not parameter.requires_grad:
                frozen_experts.add(parameter)
            if expert_format is not None:
                stored[parameter] = quantized_bytes(weight.value.shape, expert_format)
            layers[weight.module] = layers.get(weight.module, 0) + stored[parameter]
        loaded_bytes = sum(stored.values())

        blocks, site_of = [], {site.block: site for site in sites}
        shrinks_layers = in_4_bits and importlib.util.find_spec("bitsandbytes") is not None
        for block in model.get_decoder().modules():
            if block in site_of or isinstance(block, GradientCheckpointingLayer):
                linear = _linear_layers(block, site_of.get(block))
                for layer in linear if shrinks_layers else ():
                    stored[layer.weight] = math.ceil(_BYTES_OF_A_4_BIT_WEIGHT * layer.weight.numel())
                blocks.append(
                    Block(
                        routed=Routed.of(site_of[block]) if block in site_of else None,
                        outputs=sum(layer.nf if isinstance(layer, Conv1D) else layer.out_features for layer in linear),
                        dense_weights=sum(layer.weight.numel() for layer in linear),
                        nbytes=sum(stored[weight] for weight in block.parameters() if weight not in frozen_experts),
                        cached_values=_cached_values(block, config.hidden_size),
                    )
                )

        trained, head = [weight for weight in stored if weight.requires_grad], model.get_output_embeddings()
        return cls(
            blocks=blocks,
            hidden=config.hidden_size,
            vocabulary=config.vocab_size,
            itemsize=model.get_input_embeddings().weight.itemsize,
            nbytes=sum(stored.values()),
            shrinkage=loaded_bytes - sum(stored.values()),
            expert_layers=list(layers.values()),
            expert_format=expert_format,
            trained_weights=_count_trained(outline),
            trained_bytes=sum(weight.nbytes for weight in trained),
            trained_in_experts=max((_count_trained(site.experts) for site in sites), default=0),
            trains_head=head is not None and head.weight.requires_grad,
            attention_heads=config.to_dict().get("num_attention_heads") or config.hidden_size // _USUAL_HEAD_WIDTH,
        )


def _count_trained(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def _linear_layers(block: nn.Module, site: Site | None) -> list[Any]:
    """Return the linear layers of `block`, but for those of its routed experts and of adapters."""
    routed = set() if site is None else set(site.experts.modules())
    return [
        layer
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer not in routed and "lora_" not in name
    ]


def _cached_values(block: nn.Module, hidden: int) -> int:
    """Return how many keys and values the attention of `block` caches for a token. A recurrent layer caches none."""

    def of_attention(attention: nn.Module) -> int:
        widths = {name: getattr(layer, "out_features", 0) for name, layer in attention.named_children()}
        if "k_proj" in widths:
            return widths["k_proj"] + widths.get("v_proj", widths["k_proj"])
        return widths.get("kv_a_proj_with_mqa", 2 * hidden)  # Latent attention's, or a bound for a fused projection.

    return sum(of_attention(module) for module in block.modules() if hasattr(module, "is_causal"))
