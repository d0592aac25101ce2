"""Expert parallelism: the experts are spread over the ranks of a group, and FSDP2 shards all other weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_moe.compat.fsdp import adopt_trainer, announce_fsdp, count_processes, join_processes, set_timeout
from hf_moe.compat.loader import pass_on_plain_shape
from hf_moe.compat.models import switch_experts, unwrap_compiled
from hf_moe.compat.subclassing import lookalike
from hf_moe.compat.trainer import FindsTrainer
from hf_moe.nn.parallel import Schedule
from hf_moe.nn.parallel.mesh import MeshExchange, check_sizes, expert_mesh, keep_own_experts, stage_state_on_host
from hf_moe.prepare.lora.fusion import fuse_adapters
from hf_moe.prepare.offload import offloaded_parameters
from hf_moe.prepare.placement import LayerSize, Placement, Share
from hf_moe.prepare.sites import StockSite, base_model_of, find_moe, require_moe


@dataclass(frozen=True)
class Sharding:
    """A plan that says which ranks hold the experts, and in what order tokens travel to them."""

    mesh: DeviceMesh
    num_experts: int
    schedule: Schedule

    @property
    def experts(self) -> range:
        """The indexes of the experts that this rank holds."""
        rank, count = self.mesh.get_local_rank("ep"), self.num_experts // self.mesh["ep"].size()
        return range(rank * count, (rank + 1) * count)


def shard_experts(
    model: PreTrainedModel, expert_parallel_size: int, schedule: Schedule | None = None
) -> PreTrainedModel:
    """Spread the experts of `model` over groups of `expert_parallel_size` ranks, in place, and return it.

    Call it on every rank, after adding any PEFT adapter and before making the optimiser or the Trainer. The groups are
    data-parallel replicas, and within a group the other weights are sharded too. From here on, every rank must take
    part in each forward and backward pass, `generate`, `save_pretrained` and `push_to_hub`.

    `load_moe`, `convert_to_moe` and a converted model's `from_pretrained` take the last two arguments too, and never
    read or build the other ranks' experts.

    Args:
        model: A converted model or one of Transformers' own MoEs, bare or inside a `PeftModel`. Its experts may be
            quantized, and may have LoRA on them.
        expert_parallel_size: Ranks in a group. It must divide the number of experts and the number of processes.
        schedule: How a group's ranks exchange tokens. None sends them all at once.
    """
    sites = require_moe(model, "shard_experts")
    if base_model_of(model) is None:
        raise ValueError(f"shard_experts needs a Transformers model, not a {type(model).__name__}. See MoELayer.")
    if isinstance(model, FSDPModule):
        raise ValueError("The model is sharded already. To change the layout, save it and load it with the new one.")
    if offloaded_parameters(model):
        raise ValueError("The experts are offloaded, and so cannot be sharded. Use either offload or sharding.")
    num_experts = _common_size(site.num_experts for site in sites)
    for site in sites:
        if obstacle := site.obstacle_to_spreading():
            raise ValueError(f"The experts of {site.name} cannot be sharded: they {obstacle}.")
    sharding = plan_sharding(expert_parallel_size, num_experts, schedule)
    if any(isinstance(site, StockSite) for site in sites):
        switch_experts(base_model_of(model), "hf_moe")  # other implementations expect to hold all the experts
    distribute(model, sharding)
    return model


def is_sharded(model: PreTrainedModel) -> bool:
    return isinstance(model, _Sharded)


def plan_sharding(expert_parallel_size: int, num_experts: int, schedule: Schedule | None) -> Sharding:
    """Check the sizes, then join the other ranks and build the mesh."""
    schedule = schedule or Schedule()
    check_sizes(expert_parallel_size, num_experts, count_processes())
    schedule.check(expert_parallel_size, num_experts)
    return Sharding(expert_mesh(expert_parallel_size, join_processes().type), num_experts, schedule)


class OwnExperts(Placement):
    """Loads a model for `shard_experts`. Each rank reads only its own experts, and quantizes them on its own device."""

    def __init__(self, expert_parallel_size: int, schedule: Schedule | None = None, device_map: Any = None) -> None:
        """Take the arguments of `shard_experts`, and refuse any `device_map` that is meant for `from_pretrained`."""
        if device_map is not None:
            raise ValueError(f"device_map={device_map!r} and expert_parallel_size both place weights. Give one.")
        self.size, self.schedule = expert_parallel_size, schedule

    def shares(self, layers: list[LayerSize]) -> list[Share]:
        self.sharding = plan_sharding(self.size, _common_size(layer.num_experts for layer in layers), self.schedule)
        return [Share.on(join_processes(), self.sharding.experts)] * len(layers)

    def after_loading(self, model: nn.Module) -> None:
        """Make the experts' weights DTensors, by whose shapes PEFT and `prepare_moe` count the experts of all ranks."""
        num_experts = self.sharding.num_experts
        for site in find_moe(model):
            own = dict(site.experts.named_parameters(recurse=False))
            keep_own_experts(site.experts, self.sharding.mesh, num_experts)
            for name, parameter in own.items():
                pass_on_plain_shape(parameter, getattr(site.experts, name), num_experts)

    def finish(self, model: Any) -> Any:
        return shard_experts(model, self.size, self.schedule)


def load_sharded(
    cls: type[PreTrainedModel], expert_parallel_size: int, schedule: Schedule | None, *args: Any, **kwargs: Any
) -> Any:
    """Call `cls.from_pretrained(*args, **kwargs)` for a converted model, such that each rank reads only its experts."""
    placement = OwnExperts(expert_parallel_size, schedule, kwargs.get("device_map"))
    loaded = placement.placing(cls).from_pretrained(*args, **kwargs)
    placement.finish(loaded[0] if kwargs.get("output_loading_info") else loaded)
    return loaded


def distribute(model: PreTrainedModel, sharding: Sharding) -> None:
    """Shard `model`, whose layers hold either all the experts or only `sharding.experts`."""
    mesh, cls, gloo = sharding.mesh, type(model), distributed.get_backend() == "gloo"
    _place_experts(model, sharding)
    experts = {p for site in find_moe(model) for p in site.experts.parameters(recurse=False)}

    # On this mesh FSDP2 places a weight just as the experts are placed, so fused optimisers, clipping and the gradient
    # scaler see one kind of tensor. The root reshards too: an optimiser made after a forward pass would otherwise get
    # its gathered copies, and train nothing.
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in [*reversed(blocks), model]:  # inner modules first
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=experts)
        module.set_force_sum_reduction_for_comms(gloo)
    if gloo:  # gathering a CUDA DTensor over gloo crashes the process
        stage_state_on_host(model, mesh)

    with torch.no_grad():  # Broadcast as DDP does, since each rank draws a new head's weights differently.
        for parameter in model.parameters():
            distributed.broadcast(parameter.to_local(), group=mesh.get_group("dp"), group_src=0)

    model.__class__ = lookalike(cls, (_Sharded, type(model)))
    model._mesh, model._exchanges = mesh, [site.exchange for site in find_moe(model)]
    announce_fsdp(mesh.device_type)


def gather_state(model: Any) -> dict[str, Any]:
    """Return the unsharded weights that `save_pretrained` needs, in the host memory of rank 0. All ranks must call it.

    A PeftModel does not save the experts' base weights, so those are not gathered.
    """
    model = unwrap_compiled(model)
    if not hasattr(model, "get_base_model"):
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    experts = {site.experts for site in find_moe(model)}
    owners = {name for name, module in model.named_modules() if module in experts}
    state = {}
    for key, value in model.state_dict().items():
        if key.rpartition(".")[0] not in owners:
            unsharded = value.full_tensor() if isinstance(value, DTensor) else value
            if distributed.get_rank() == 0:
                state[key] = unsharded.cpu()
    return state


def _common_size(counts: Iterable[int]) -> int:
    """Return the number of experts that every layer has, given the `counts` of them."""
    if len(sizes := set(counts)) > 1:
        raise ValueError(f"shard_experts needs layers of one size, not of {sorted(sizes)} experts. Train it unsharded.")
    return sizes.pop()


def _place_experts(model: PreTrainedModel, sharding: Sharding) -> None:
    for site in find_moe(model):
        keep_own_experts(site.experts, sharding.mesh, sharding.num_experts)
        fuse_adapters(site.module.experts)
        site.spread(MeshExchange(sharding.mesh, sharding.schedule))


class _Sharded(FindsTrainer):
    """The mixin of a sharded model, which changes how it meets a Trainer, averages gradients and saves."""

    _mesh: DeviceMesh
    _exchanges: list[MeshExchange]

    def meet(self, trainer: Any) -> None:
        adopt_trainer(trainer, self._mesh.device_type, gather_state)
        arguments = trainer.args
        if arguments.ddp_timeout != type(arguments).ddp_timeout:
            set_timeout(self._mesh.get_all_groups(), arguments.ddp_timeout_delta)  # the groups may predate `arguments`

    def set_requires_gradient_sync(self: Any, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        super().set_requires_gradient_sync(requires_gradient_sync, recurse=recurse)  # type: ignore[misc]
        for exchange in self._exchanges:
            exchange.synchronize = requires_gradient_sync

    def save_pretrained(self: Any, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """Write an ordinary checkpoint from rank 0. All ranks must call this, unless `state_dict` is given."""
        weights = gather_state(self) if state_dict is None else state_dict
        if distributed.get_rank() == 0:
            # Gathering has made two tensors of each tied weight, and Transformers would store both.
            tied = {name: weights[source] for name, source in self.all_tied_weights_keys.items() if source in weights}
            super().save_pretrained(*args, state_dict=weights | tied, **kwargs)  # type: ignore[misc]
        if state_dict is None:
            distributed.barrier()  # so that any rank can read the files at once
