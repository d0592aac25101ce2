"""Refusing a job that cannot run, in one line that says what it needs and what would help."""

from hf_moe.train.fitting.job import Job
from hf_moe.train.fitting.layout import Layout, layouts_of
from hf_moe.train.fitting.machine import in_gb, in_gib
from hf_moe.train.fitting.memory import Memory, host_bytes_of, peak_of

_SURE_SHARE_OF_ACTIVATIONS = 0.7
"""A job is refused only if it would not fit even with this share of its estimated activations."""
_MOST_WAYS_OUT = 3


def check_can_offload(job: Job) -> None:
    """Raise if none of the job's models has experts that can be offloaded."""
    if all(model.obstacle for model in job.models):
        experts, obstacle = in_gib(sum(job.trained.expert_layers)), job.models[0].obstacle
        way_out = "Remove it." if job.has_adapter else "Remove it, or train an adapter on frozen experts (use_peft)."
        raise ValueError(f"offload_experts cannot move the {experts} of experts, since {obstacle}. {way_out}")


def too_little_memory(job: Job, layouts: list[Layout]) -> str | None:
    """Return why `job` cannot run in any of these `layouts` with one micro-batch in a pass, or None if it may."""
    machine, passes = job.machine, job.lengths.longest_passes(None)
    needs = {layout: peak_of(job, layout, passes) for layout in layouts}
    if machine.gpu_bytes is None:
        (memory,), (layout,) = needs.values(), layouts
        ranks, each = machine.ranks_on_host, memory.peak + layout.streamed_bytes
        if ranks * (each - memory.activations) <= machine.host_bytes + machine.swap_bytes:
            return None
        return (
            f"this run needs about {in_gb(ranks * each)} of the host's memory, and {in_gb(machine.host_bytes)} are "
            f"available. {_ways_out(job, layout, memory)}"
        )

    fitting = [layout for layout, memory in needs.items() if _sure_bytes(memory) <= machine.gpu_bytes]
    if not fitting:
        layout = min(layouts, key=lambda layout: needs[layout].peak)
        memory, even = needs[layout], " even with its experts offloaded" if layout.streamed_bytes else ""
        obstacle = job.models[0].obstacle if job.has_adapter else None
        hindrance = f" Its experts cannot be offloaded, since {obstacle}." if obstacle else ""
        return (
            f"this run needs about {in_gib(memory.peak)} on each GPU{even} ({memory.describe()}), and "
            f"{in_gib(machine.gpu_bytes)} are free.{hindrance} {_ways_out(job, layout, memory)}"
        )
    if (least := host_bytes_of(job, fitting[0], job.lengths.longest_micro_batch)) <= machine.host_bytes:
        return None
    copies = f", a copy for each of {machine.ranks_on_host} ranks" if machine.ranks_on_host > 1 else ""
    ways_out = ["Free some", *_quantizing(job), "take a GPU with more memory", *_sharding(job)]
    return (
        f"with {in_gib(machine.gpu_bytes)} free on the GPU, this run's offloaded experts need at least {in_gb(least)} "
        f"of the host's memory{copies}, and {in_gb(machine.host_bytes)} are available. {', or '.join(ways_out)}."
    )


def _sure_bytes(memory: Memory) -> float:
    return memory.peak - (1 - _SURE_SHARE_OF_ACTIVATIONS) * memory.activations


def _ways_out(job: Job, layout: Layout, memory: Memory) -> str:
    """Name the settings that bear on the most memory."""
    state, tokens = memory.gradients + memory.optimizer, job.lengths.longest_micro_batch
    at_stake = dict.fromkeys(_sharding(job), (memory.weights + state) // 2)
    if job.machine.gpu_bytes is not None:
        *_, all_offloaded = layouts_of(job)
        at_stake["remove offload_experts: false"] = layout.resident_bytes - all_offloaded.resident_bytes
    at_stake |= dict.fromkeys(_quantizing(job), layout.placements[0].resident_expert_bytes * 2 // 3)
    if job.has_adapter:
        at_stake["lower lora_r"] = state
    else:
        at_stake["train an adapter (use_peft) or low-rank experts (expert_rank)"] = state
    if job.generation is not None:
        at_stake["lower max_completion_length or steps_per_generation"] = memory.activations
    else:
        at_stake[f"lower max_length (a micro-batch has up to {tokens:,} tokens)"] = memory.activations // 2
    if not job.is_checkpointed:
        at_stake["set gradient_checkpointing"] = memory.activations * 4 // 5
    if job.batch_size > 1:
        at_stake["lower per_device_train_batch_size"] = memory.activations * 3 // 5
    best = sorted(filter(lambda way: at_stake[way] > 0, at_stake), key=lambda way: -at_stake[way])[:_MOST_WAYS_OUT]
    return f"To need less, {', or '.join(best)}."


def _quantizing(job: Job) -> list[str]:
    can_shrink = job.has_adapter and job.trained.expert_format in (None, "fp8")
    return ["quantize the experts (expert_quantization: nf4)"] if can_shrink else []


def _sharding(job: Job) -> list[str]:
    can_shard = job.can_be_sharded and job.machine.gpu_bytes is not None
    return ["share the model among more GPUs (expert_parallel_size)"] if can_shard else []
