"""`Offloading`: loads a model's experts from their files straight into the host's pinned memory."""

from functools import partial
from typing import Any

import torch
from torch import nn

from hf_moe.compat.loader import sole_device
from hf_moe.prepare.offload.host_memory import check_host_memory, pinned_empty
from hf_moe.prepare.offload.placement import kept_layers, offload_experts
from hf_moe.prepare.placement import LayerSize, Placement, Share
from hf_moe.prepare.sites import find_moe


class Offloading(Placement):
    """Loads a model for `offload_experts`. The layers that are kept go to the GPU, and never stay on the host.

    Attributes:
        keep_gib: As for `offload_experts`.
        device: Where the model runs. Give `from_pretrained` this as its `device_map`, for the other weights.
    """

    def __init__(self, keep_gib: float, device_map: Any = None) -> None:
        """Run on the one device that `device_map` names, or without one on the current GPU, or else on the CPU."""
        if device_map is None:
            device_map = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if (device := sole_device(device_map)) is None:
            raise ValueError(
                f"device_map={device_map!r} spreads the model, and offloaded experts stream to one device. Name that "
                "one, or leave device_map out."
            )
        self.keep_gib = keep_gib
        self.device = torch.empty(0, device=device).device  # with its index, for the loader's threads

    def shares(self, layers: list[LayerSize]) -> list[Share]:
        kept = kept_layers([layer.nbytes for layer in layers], self.keep_gib)
        check_host_memory(sum(layer.nbytes for index, layer in enumerate(layers) if index not in kept))
        on_host = partial(pinned_empty, device=self.device)
        shares = [Share.on(self.device, range(layer.num_experts)) for layer in layers]
        return [share if index in kept else share._replace(allocate=on_host) for index, share in enumerate(shares)]

    def after_loading(self, model: nn.Module) -> None:
        """Freeze the experts, which the loader makes trainable."""
        for site in find_moe(model):
            site.experts.requires_grad_(False)

    def finish(self, model: Any) -> Any:
        return offload_experts(model, self.keep_gib).to(self.device)
