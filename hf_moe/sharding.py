"""Expert parallelism for converted models: experts on the ranks of a group, all other weights under FSDP2."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import PreTrainedModel

from hf_moe.compat.fsdp import announce_fsdp, count_processes, join_processes
from hf_moe.parallel import Schedule
from hf_moe.parallel.mesh import MeshExchange, check_sizes, expert_mesh, keep_own_experts, stage_state_on_host
from hf_moe.upcycling.families import family_of


@dataclass(frozen=True)
class Sharding:
    """Where `num_experts` experts go, and how tokens reach them."""

    mesh: DeviceMesh
    num_experts: int
    schedule: Schedule

    @property
    def experts(self) -> range:
        """The experts of this rank."""
        rank, count = self.mesh.get_local_rank("ep"), self.num_experts // self.mesh["ep"].size()
        return range(rank * count, (rank + 1) * count)


def shard_experts(
    model: PreTrainedModel, expert_parallel_size: int, schedule: Schedule | None = None
) -> PreTrainedModel:
    """Spread the experts of a converted `model` over groups of `expert_parallel_size` ranks, in place, and return it.

    Call it on every rank, after adding any PEFT adapter and before making the optimiser or the Trainer. The groups are
    data-parallel replicas, and within a group the other weights are sharded too. From here on, every rank must take
    part in each forward and backward pass, `generate`, `save_pretrained` and `push_to_hub`.

    `convert_to_moe` and `from_pretrained` take the same two arguments, and never build the other ranks' experts.
    """
    if not hasattr(model, "moe_layers"):
        raise ValueError(f"shard_experts needs a converted model, not a {type(model).__name__}. Call convert_to_moe.")
    if isinstance(model, FSDPModule):
        raise ValueError("The model is sharded already. To change the layout, save it and load it with the new one.")
    distribute(model, plan_sharding(expert_parallel_size, model.moe_config.num_experts, schedule))
    return model


def is_sharded(model: PreTrainedModel) -> bool:
    return isinstance(model, _Sharded)


def plan_sharding(expert_parallel_size: int, num_experts: int, schedule: Schedule | None) -> Sharding:
    """Check the sizes, then meet the other ranks."""
    schedule = schedule or Schedule()
    check_sizes(expert_parallel_size, num_experts, count_processes())
    schedule.check(expert_parallel_size, num_experts)
    return Sharding(expert_mesh(expert_parallel_size, join_processes().type), num_experts, schedule)


def load_sharded(
    cls: type[PreTrainedModel], expert_parallel_size: int, schedule: Schedule | None, *args: Any, **kwargs: Any
) -> Any:
    """`cls.from_pretrained(*args, **kwargs)`, with each rank reading its own experts only."""
    if kwargs.get("device_map") is not None:
        raise ValueError(f"device_map={kwargs['device_map']!r} and expert_parallel_size both place weights. Give one.")

    def load_own_experts(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        # The model is still on the meta device. Transformers reads just the local slice of a DTensor.
        model.__class__ = cls
        _place_experts(model, plan_sharding(expert_parallel_size, model.moe_config.num_experts, schedule))
        return cls._load_pretrained_model(model, *args, **kwargs)

    loader = _subclass(cls, (cls,), _load_pretrained_model=staticmethod(load_own_experts))
    loaded = loader.from_pretrained(*args, **kwargs)
    shard_experts(loaded[0] if kwargs.get("output_loading_info") else loaded, expert_parallel_size, schedule)
    return loaded


def distribute(model: PreTrainedModel, sharding: Sharding) -> None:
    """Shard `model`, whose layers hold all experts or just `sharding.experts`."""
    mesh, cls, gloo = sharding.mesh, type(model), distributed.get_backend() == "gloo"
    _place_experts(model, sharding)
    experts = {p for layer in model.moe_layers().values() for p in layer.experts.parameters(recurse=False)}

    # On this mesh FSDP2 places a weight just as the experts are placed, so fused optimisers, clipping and the gradient
    # scaler see one kind of tensor. The root reshards too: an optimiser made after a forward pass would otherwise get
    # its gathered copies, and train nothing.
    converted = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside PEFT's wrapper
    for module in [*family_of(model.config).blocks(converted), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=experts)
        module.set_force_sum_reduction_for_comms(gloo)
    if gloo:  # gathering a CUDA DTensor over gloo crashes the process
        stage_state_on_host(model, mesh)

    with torch.no_grad():  # as DDP does: a new head, for one, is drawn differently on each rank
        for parameter in model.parameters():
            distributed.broadcast(parameter.to_local(), group=mesh.get_group("dp"), group_src=0)

    model.__class__ = _subclass(cls, (_Sharded, type(model)))
    model._mesh = mesh
    announce_fsdp(mesh.device_type)


def _place_experts(model: PreTrainedModel, sharding: Sharding) -> None:
    for layer in model.moe_layers().values():
        keep_own_experts(layer.experts, sharding.mesh, sharding.num_experts)
        layer.exchange = MeshExchange(sharding.mesh, sharding.schedule)


def _subclass(original: type, bases: tuple[type, ...], **members: Any) -> Any:
    """A class that passes for `original`. Transformers saves a model's class name, and looks its source up by it."""
    return type(original.__name__, bases, {"__module__": original.__module__, **members})


class _Sharded:
    """What a sharded model does differently."""

    _mesh: DeviceMesh

    @property
    def tp_size(self) -> None:
        # Trainer asks this just before it builds its Accelerator. That is the model's one chance to speak after
        # TrainingArguments has reset accelerate's state. Were it missed, DDP would refuse the model.
        announce_fsdp(self._mesh.device_type)

    def set_requires_gradient_sync(self: Any, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        super().set_requires_gradient_sync(requires_gradient_sync, recurse=recurse)  # type: ignore[misc]
        for layer in self.moe_layers().values():
            layer.exchange.synchronize = requires_gradient_sync

    def save_pretrained(self: Any, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """Write an ordinary checkpoint from rank 0. All ranks must call this, unless given the whole `state_dict`."""
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(self, options=options) if state_dict is None else state_dict
        if distributed.get_rank() == 0:
            # Gathering has made two tensors of each tied weight, and Transformers would store both.
            tied = {name: weights[source] for name, source in self.all_tied_weights_keys.items() if source in weights}
            super().save_pretrained(*args, state_dict=weights | tied, **kwargs)  # type: ignore[misc]
        if state_dict is None:
            distributed.barrier()  # so that any rank can read the files at once
