"""Streams the offloaded layers' weights from the host through fixed buffers on the GPU.

Layer i always arrives in buffer i modulo `BUFFERS`, so its weights have the same address in every pass. That keeps CUDA
graphs valid, and whatever autograd has saved: the backward pass only has to fill the buffer again. While one layer
computes, a side stream copies the next, or in a backward pass the one before.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_moe.compat.autograd import in_backward
from hf_moe.compat.conversion import parameter_table
from hf_moe.nn.projections import OWNER, owner_of, weight_names
from hf_moe.prepare.offload.host_memory import laid_out_like, mapped, pinned
from hf_moe.prepare.rounding import round_up

BUFFERS = 2
"""One buffer is read while the other is filled. The copies follow each other without a gap, so more would not help."""
_ALIGNMENT = 512

Weights = dict[str, nn.Parameter]


def offloadable_parameters(experts: nn.Module) -> Weights:
    """Return the two weights of stacked `experts`, with any scales. The biases are small, and stay on the GPU."""
    return _Layer.of(experts).weights()


def offloaded_parameters(model: nn.Module) -> Weights:
    """Return the parameters of `model` that live on the host whatever its device, under their keys."""
    return {
        f"{prefix}.{name}".lstrip("."): weight
        for prefix, module in model.named_modules()
        if owner_of(module) is not None
        for name, weight in offloadable_parameters(module).items()
    }


def on_device(experts: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which `experts` hold their weights on `device`, offloaded or not.

    Use it to read the weights, or to call one layer many times. No other layer may run inside, and no backward pass may
    follow.
    """
    return nullcontext() if (owner := owner_of(experts)) is None else owner.lend(experts, device)


class _Layer(NamedTuple):
    """Finds a layer's weights anew each time, since quantizing, pruning or loading may have replaced them.

    It refers to the module's table of parameters and not to the module, so that `del model` frees the model at once.
    """

    table: dict[str, Any]
    names: tuple[str, ...]

    @classmethod
    def of(cls, experts: nn.Module) -> "_Layer":
        return cls(parameter_table(experts), weight_names(experts))

    def weights(self) -> Weights:
        return {
            name: weight
            for name, weight in self.table.items()
            if weight is not None and name.startswith(self.names) and not name.endswith("_bias")
        }


class ExpertStream:
    """The offloaded layers of one model, in the order in which a forward pass meets them."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = [_Layer.of(experts) for experts in layers]
        self._buffers: _Buffers | None = None
        self._latest = -1

    def __len__(self) -> int:
        return len(self._layers)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": None}

    def place(self, device: torch.device) -> None:
        """Put the weights in pinned memory and make the buffers on `device`, unless that has been done."""
        self._buffers_for(device, range(len(self._layers)))

    def begin_pass(self) -> None:
        """Start to copy the first layer, which would otherwise be copied only when it is needed."""
        if self._buffers is not None:
            buffers, self._latest = self._buffers_for(self._buffers.device, range(1)), -1
            buffers.forget()
            buffers.fill(0)

    def fetch(self, index: int, device: torch.device) -> Weights:
        """Return a layer's weights in its buffer, for work on the current stream until another layer is fetched."""
        following = index - 1 if in_backward() else index + 1
        wanted = [index, following] if 0 <= following < len(self._layers) else [index]
        buffers = self._buffers_for(device, wanted)
        # A new pass trusts no buffer. The weights may have changed in place, as when an adapter is merged.
        if index <= self._latest and not in_backward():
            buffers.forget()
        self._latest = index
        for layer in wanted:
            buffers.fill(layer)
        return buffers.wait_for(index)

    def in_place(self, index: int, device: torch.device) -> Weights:
        """Return a layer's weights as tensors through which kernels read the host's memory directly."""
        return self._buffers_for(device, [index]).mapped[index]

    def _buffers_for(self, device: torch.device, indices: range | list[int]) -> "_Buffers":
        """Return the buffers, which are made anew if the device or the weights of one of these layers have changed."""
        old = self._buffers
        if old is not None and old.device == device and all(old.serves(i, self._layers[i].weights()) for i in indices):
            return old
        old = self._buffers = None  # The old buffers, and any weights that only they still hold, are freed first.
        with torch.inference_mode(False):
            layers = [layer.weights() for layer in self._layers]
            for weights in layers:
                for weight in weights.values():
                    weight.data = pinned(weight.data, device)
            self._buffers = _Buffers(layers, device)
        return self._buffers


class StreamedLayer(NamedTuple):
    """The `WeightOwner` of one offloaded layer."""

    stream: ExpertStream
    position: int

    @property
    def is_last(self) -> bool:
        return self.position == len(self.stream) - 1

    @contextmanager
    def lend(self, experts: Any, device: torch.device, is_sparse: bool = False) -> Iterator[Callable[[], object]]:
        at_rest = offloadable_parameters(experts)
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in at_rest.values()):
            raise ValueError("Offloaded experts cannot be trained. Freeze them and put LoRA on them.")
        # A CUDA graph would repeat the copies at each launch, and the buffers would no longer hold what is recorded.
        is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        reads_in_place = is_captured or (is_sparse and not torch.is_grad_enabled())
        get = partial(self.stream.in_place if reads_in_place else self.stream.fetch, self.position, device)

        parameter_table(experts).update(get())
        del vars(experts)[OWNER]
        try:
            yield get
        finally:
            parameter_table(experts).update(at_rest)
            vars(experts)[OWNER] = self


class _Buffers:
    """The memory on one device into which the `layers` are copied, and a record of what it holds.

    Attributes:
        mapped: Each layer's weights, as the device sees them in the host's memory.
    """

    def __init__(self, layers: list[Weights], device: torch.device) -> None:
        self.device, self._runtime = device, torch.get_device_module(device)
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else self._runtime.Stream()
        size = max(sum(map(_aligned_bytes, weights.values())) for weights in layers)
        memory = [torch.empty(size, dtype=torch.uint8, device=device) for _ in layers[:BUFFERS]]
        for buffer in memory if device.type == "cuda" else ():
            buffer.record_stream(self._side)  # Once it is freed, it is not reused before a queued copy has ended.

        self._sources = [{name: weight.data for name, weight in weights.items()} for weights in layers]
        self._targets = [_carved(weights, memory[index % BUFFERS]) for index, weights in enumerate(layers)]
        self._lent = [_parameters_like(*pair) for pair in zip(layers, self._targets, strict=True)]
        self.mapped = [
            _parameters_like(weights, {name: mapped(weight.data, device) for name, weight in weights.items()})
            for weights in layers
        ]
        self._filled = [self._runtime.Event() for _ in memory]
        self._holds: dict[int, int] = {}

    def serves(self, index: int, weights: Weights) -> bool:
        """Return whether these are still the `weights` that the buffers were made for."""
        sources = self._sources[index]
        return weights.keys() == sources.keys() and all(_place(weights[n]) == _place(sources[n]) for n in sources)

    def forget(self) -> None:
        self._holds.clear()

    def fill(self, index: int) -> None:
        """Queue the copy of a layer into its buffer, unless it is there already."""
        if self._holds.get(buffer := index % BUFFERS) == index:
            return
        self._holds.pop(buffer, None)
        self._side.wait_stream(self._runtime.current_stream(self.device))  # Queued work may still read the old layer.
        with self._runtime.stream(self._side):
            for name, target in self._targets[index].items():
                target.copy_(self._sources[index][name], non_blocking=True)
        self._filled[buffer].record(self._side)
        self._holds[buffer] = index

    def wait_for(self, index: int) -> Weights:
        """Have the current stream wait for a layer's copy, and return the layer's weights in its buffer."""
        self._runtime.current_stream(self.device).wait_event(self._filled[index % BUFFERS])
        return self._lent[index]


def _aligned_bytes(tensor: Tensor) -> int:
    return round_up(tensor.nbytes, _ALIGNMENT)


def _carved(weights: Weights, memory: Tensor) -> dict[str, Tensor]:
    """Return tensors like `weights` that lie one after another in `memory`."""
    starts = accumulate(map(_aligned_bytes, weights.values()), initial=0)
    return {n: laid_out_like(w, memory[start:]) for (n, w), start in zip(weights.items(), starts, strict=False)}


def _parameters_like(weights: Weights, values: dict[str, Tensor]) -> Weights:
    """Return `values` as parameters of the classes of `weights`. Through `data`, autograd sees no write to a buffer."""
    return {name: type(weight)(values[name].data, False) for name, weight in weights.items()}


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype
