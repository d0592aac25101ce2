"""A layout says where the experts of each of a job's models are, and whether the GPU keeps room for CUDA graphs."""

from collections.abc import Iterator
from typing import NamedTuple

from hf_moe.prepare.memory import GIB
from hf_moe.prepare.offload import BUFFERS
from hf_moe.train.fitting.job import Job, Model


class Placement(NamedTuple):
    """A `model` with so many `streamed_layers` of experts in the host's memory."""

    model: Model
    streamed_layers: int

    @property
    def kept_layers(self) -> int:
        return len(self.model.sizes.expert_layers) - self.streamed_layers

    @property
    def streamed_bytes(self) -> int:
        layers = self.model.sizes.expert_layers
        return sum(layers) * self.streamed_layers // max(len(layers), 1)

    @property
    def resident_expert_bytes(self) -> int:
        """What the model's experts take on the GPU: the kept layers, and the buffers through which others stream."""
        layers = self.model.sizes.expert_layers
        return sum(layers) - self.streamed_bytes + (BUFFERS * max(layers) if self.streamed_layers else 0)

    @property
    def resident_bytes(self) -> int:
        return self.model.sizes.nbytes - sum(self.model.sizes.expert_layers) + self.resident_expert_bytes

    @property
    def keep_gib(self) -> float | None:
        """The argument of `offload_experts`, or None if the model is not offloaded."""
        if not self.streamed_layers:
            return None
        layers = self.model.sizes.expert_layers  # Half a layer more covers their biases, and keeps no further one.
        return (self.kept_layers + 0.5) * sum(layers) / len(layers) / GIB if self.kept_layers else 0.0


class Layout(NamedTuple):
    """The `placements` of a job's models, in their order."""

    placements: tuple[Placement, ...]
    has_graphs: bool = False

    @property
    def streamed_bytes(self) -> int:
        return sum(placement.streamed_bytes for placement in self.placements)

    @property
    def resident_bytes(self) -> int:
        return sum(placement.resident_bytes for placement in self.placements)


def layouts_of(job: Job) -> Iterator[Layout]:
    """Yield the layouts of `job` without graphs, from that which streams nothing to that which streams all it can.

    Frozen models give up their layers first, since they have no backward pass and so read each layer only once.
    """
    placements = [Placement(model, 0) for model in job.models]
    yield Layout(tuple(placements))
    for place, model in reversed(list(enumerate(job.models))):
        layers = 0 if model.obstacle else len(model.sizes.expert_layers)
        for streamed in range(min(BUFFERS + 1, layers), layers + 1) if layers else ():  # Fewer would free nothing.
            placements[place] = Placement(model, streamed)
            yield Layout(tuple(placements))
