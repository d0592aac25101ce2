"""`offload_experts`, which decides where each layer's experts live."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_moe.compat.conversion import convert_through, hide_from_ddp
from hf_moe.compat.models import has_stacked_experts
from hf_moe.nn.projections import OWNER
from hf_moe.prepare.memory import GIB
from hf_moe.prepare.model import prepare_moe
from hf_moe.prepare.offload.block_inputs import BlockInputs
from hf_moe.prepare.offload.host_memory import check_host_memory
from hf_moe.prepare.offload.stream import ExpertStream, StreamedLayer, offloadable_parameters, offloaded_parameters
from hf_moe.prepare.sites import base_model_of, require_moe

Model = TypeVar("Model", bound=nn.Module)


def offload_experts(model: Model, keep_gib: float = 0) -> Model:
    """Have the frozen experts of `model` live in the host's memory, and stream to the GPU ahead of their use.

    `model.cuda()` and the Trainer then move all else, and the results are those of a model that fits the GPU. Where the
    GPU is short of memory, the inputs of checkpointed blocks wait on the host too. The model is changed in place,
    prepared if it was not, and returned. Calling this again moves layers to fit the new `keep_gib`.

    Args:
        model: One of Transformers' MoEs or a converted one, on the CPU or on one GPU, with or without adapters. Its
            experts must be frozen, as they are once they are quantized or the model has a PEFT adapter.
        keep_gib: So many GiB of experts stay on the GPU, in whole layers.
    """
    sites = require_moe(model, "offload_experts")
    if obstacle := offload_obstacle(model):
        raise ValueError(f"offload_experts cannot serve this model: {obstacle}")
    layers = list(dict.fromkeys(site.experts for site in sites))
    sizes = [sum(weight.nbytes for weight in offloadable_parameters(experts).values()) for experts in layers]
    kept = kept_layers(sizes, keep_gib)
    streamed = [experts for index, experts in enumerate(layers) if index not in kept]
    check_host_memory(_bytes_still_to_take(streamed))

    device, stream = next(sites[0].router.parameters()).device, ExpertStream(streamed) if streamed else None
    if stream is not None and device.type == "cuda":
        stream.place(device)
    for experts in layers:
        vars(experts).pop(OWNER, None)
        convert_through(experts, None)
    for position, experts in enumerate(streamed):
        vars(experts)[OWNER] = StreamedLayer(stream, position)  # type: ignore[arg-type]
        convert_through(experts, _convert_on_host)
    for site in sites:
        site.module.to(device)
    torch.cuda.empty_cache()  # Later weights would otherwise be scattered over the memory that the experts have left.

    inner: Any = base_model_of(model)
    hide_from_ddp(model if inner is None else inner, offloaded_parameters)
    if inner is not None:
        prepare_moe(model)
        inner.base_model.moe_observer.offload = _Offload(stream, max(sizes))
    return model


def offload_obstacle(model: nn.Module) -> str | None:
    """Return why the experts of `model` cannot be offloaded, with the way out, or None. The model may be on meta."""
    sites = require_moe(model, "offload_experts")
    if others := [site.experts for site in sites if not has_stacked_experts(site.experts)]:
        return f"its experts are {type(others[0]).__name__}, and only stacked feed-forward experts stream. Leave them."
    weights = [weight for site in sites for weight in offloadable_parameters(site.experts).values()]
    if any(site.exchange is not None for site in sites) or any(isinstance(weight, DTensor) for weight in weights):
        return "its experts are sharded. Use either offload, under DDP, or sharding."
    if trained := sum(weight.nbytes for weight in weights if weight.requires_grad):
        return f"{trained / GIB:.2g} GiB of its experts are trainable. Quantize or freeze them, or add LoRA first."
    if len({weight.device for site in sites for weight in site.router.parameters()}) > 1:
        return "it is spread over several devices. Load it without a device_map, or with one that names one device."
    return None


def kept_layers(sizes: Sequence[int], keep_gib: float) -> set[int]:
    """Return which layers, of these sizes in bytes, stay on the GPU within `keep_gib`.

    They are spread evenly, so that each copy has as much work as possible to hide behind. The first layer stays first.
    """
    if isinstance(keep_gib, bool) or not isinstance(keep_gib, int | float) or not keep_gib >= 0:
        raise ValueError(f"keep_gib={keep_gib!r} must be a number of GiB, 0 or more.")
    for count in range(len(sizes), 0, -1):
        kept = {index * len(sizes) // count for index in range(count)}
        if sum(sizes[index] for index in kept) <= keep_gib * GIB:
            return kept
    return set()


def _bytes_still_to_take(layers: list[nn.Module]) -> int:
    """Return the host memory that offloading adds. A weight on the host gives up its old memory as it is pinned."""
    weights = [weight for experts in layers for weight in offloadable_parameters(experts).values()]
    on_host = {weight.data_ptr(): weight.nbytes for weight in weights if weight.is_cpu}
    return sum(weight.nbytes for weight in weights) - sum(on_host.values())


def _convert_on_host(experts: Any, convert: Callable[[Callable], object], change: Callable[[Tensor], Tensor]) -> None:
    """Serve `to`, `cuda` and their like for offloaded experts, whose weights take a new dtype but no new device."""
    offloaded = {id(weight) for weight in offloadable_parameters(experts).values()}

    def change_all_but_their_device(tensor: Tensor) -> Tensor:
        if id(tensor) not in offloaded or (example := change(tensor.new_empty(0))).is_meta:
            return change(tensor)
        return tensor.to(example.dtype)

    convert(change_all_but_their_device)
    owner = getattr(experts, OWNER)
    # Pinning waits for the last layer, so that it is done once even if every layer gets a new dtype.
    if owner.is_last and (device := change(torch.empty(0, device="cpu")).device).type == "cuda":
        owner.stream.place(device)


class _Offload(NamedTuple):
    """What the observer of an offloaded model calls at the start of each pass that has a graph."""

    stream: ExpertStream | None
    layer_bytes: int

    def begin_pass(self, blocks: int) -> BlockInputs:
        if self.stream is not None:
            self.stream.begin_pass()
        return BlockInputs(blocks, self.layer_bytes)
