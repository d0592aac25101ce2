"""The memory that a job takes in a layout. Weights and the optimizer's state are arithmetic, the rest an estimate."""

import dataclasses
from typing import NamedTuple

from hf_moe.prepare.compiling.block_graphs import SPARE_MEMORY_IN_ACTIVATIONS
from hf_moe.prepare.compiling.decoding_steps import MOST_KEPT_SHARE
from hf_moe.prepare.memory import GIB
from hf_moe.prepare.offload.block_inputs import reserved_bytes
from hf_moe.train.fitting import activations
from hf_moe.train.fitting.activations import block_input
from hf_moe.train.fitting.job import Job
from hf_moe.train.fitting.layout import Layout
from hf_moe.train.fitting.lengths import LongestPasses

_MOMENTS = {"sgd": 0, "adafactor": 0, "lion_32bit": 1, "rmsprop": 1, "adagrad": 1}  # The others keep two.
_LIBRARY_BYTES = GIB // 16  # cuBLAS's workspaces and the like.
_GRAPH_SLOTS = 20  # Where lengths vary, the slots of all graphs come to so many inputs of the longest pass.
_LOADING_SHARE = 0.1  # While experts load, the host holds this much more than them.
_UNUSABLE_BYTES, _UNUSABLE_SHARE = GIB // 2, 0.25
"""The allocator loses about so much to gaps: a fixed amount, and a share of the activations."""


class Memory(NamedTuple):
    """The bytes that a job holds on one device at its peak. `activations` is all that the first three leave out."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def peak(self) -> int:
        return sum(self)

    def describe(self) -> str:
        """Return the parts in words, in GiB."""
        return ", ".join(f"{name} {nbytes / GIB:.1f}" for name, nbytes in zip(self._fields, self, strict=True))


def peak_of(job: Job, layout: Layout, passes: LongestPasses) -> Memory:
    """Return the memory of `job` in this `layout`, in whichever of its `passes` takes the most."""
    if layout.has_graphs and not job.is_checkpointed and max(passes) <= job.most_graphed_tokens:
        # Graphs recompute each block. The first update has none yet, and no state in the optimizer either.
        first_update = peak_of(job, layout._replace(has_graphs=False), passes)._replace(optimizer=0)
        return max(first_update, peak_of(dataclasses.replace(job, is_checkpointed=True), layout, passes), key=sum)
    memories = [
        _memory_of(job, layout, tokens, follows_a_pass, _inputs_on_host(job, layout, tokens, follows_a_pass))
        for tokens, follows_a_pass in ((passes.first, False), (passes.later, True))
        if tokens
    ]
    return max(memories, key=sum)


def room_for(job: Job, layout: Layout, tokens: int) -> int:
    """Return the free memory with which passes of up to so many `tokens` run in this `layout` without a hitch."""
    inputs_on_host = len(job.trained.blocks) if _offloads_inputs(job, layout) else 0
    memory = _memory_of(job, layout, tokens, job.lengths.micro_batches > 1, inputs_on_host)
    room = memory.peak + _UNUSABLE_BYTES + int(_UNUSABLE_SHARE * memory.activations)
    if not layout.has_graphs:
        return room
    graphed = min(tokens, job.most_graphed_tokens)
    at_rest = memory.weights + memory.optimizer + _fixed(job, layout, tokens)
    to_capture = SPARE_MEMORY_IN_ACTIVATIONS * block_input(job.trained, graphed) + 2 * job.trained.largest_block
    return max(room + _pool(job, graphed), at_rest + to_capture)


def input_bytes_on_host(job: Job, layout: Layout, tokens: int) -> int:
    """Return how much of the blocks' inputs waits on the host in a pass of so many `tokens`."""
    return _inputs_on_host(job, layout, tokens, follows_a_pass=False) * block_input(job.trained, tokens)


def host_bytes_of(job: Job, layout: Layout, tokens: int) -> int:
    """Return what `layout` takes of the host's memory, in a pass of so many `tokens`. Each rank has its own copy."""
    beside = max(input_bytes_on_host(job, layout, tokens), int(_LOADING_SHARE * layout.streamed_bytes))
    return (layout.streamed_bytes + beside) * job.machine.ranks_on_host


def _state(job: Job, layout: Layout) -> Memory:
    """Return the memory that does not depend on the tokens."""
    model, ranks = job.trained, job.expert_ranks
    gradients = model.trained_bytes // ranks
    moments = _MOMENTS.get(job.optimizer, 2) * model.trained_bytes
    return Memory(
        weights=layout.resident_bytes // ranks + gradients * job.copies_adapter,
        gradients=2 * gradients if job.is_data_parallel else gradients,  # DDP's buckets are a second copy.
        optimizer=(2 * model.trained_weights if "8bit" in job.optimizer else moments) // ranks,
        activations=0,
    )


def _memory_of(job: Job, layout: Layout, tokens: int, follows_a_pass: bool, inputs_on_host: int) -> Memory:
    """Return the memory of an update at the peak of a pass of so many `tokens`, of its rollouts or of its step.

    A pass that `follows_a_pass` of its update starts with all gradients there. In any other, they take the place of the
    activations that the backward pass frees.
    """
    gradients, block = job.trained.trained_bytes // job.expert_ranks, activations.working_set(job, tokens)
    saved = activations.saved(job, tokens) - inputs_on_host * block_input(job.trained, tokens)
    at_the_head = saved + max(activations.loss(job, tokens), _frozen_passes(job, tokens))
    if follows_a_pass:
        in_the_pass = gradients + max(at_the_head, saved + block)
    else:
        in_the_pass = max(at_the_head, max(saved, gradients) + block)
    in_the_step = gradients * (2 if job.optimizer == "adamw_torch" else 1)  # Unfused, it takes a copy of one moment.
    in_rollouts = activations.rollouts(job) - _kept_cache(job, layout)
    most = _fixed(job, layout, tokens) + max(in_the_pass, in_the_step, in_rollouts)
    state = _state(job, layout)
    while_loading = job.trained.shrinkage - state.optimizer
    return state._replace(activations=max(most, while_loading) - gradients)


def _offloads_inputs(job: Job, layout: Layout) -> bool:
    return job.is_checkpointed and layout.placements[0].streamed_layers > 0 and job.machine.gpu_bytes is not None


def _inputs_on_host(job: Job, layout: Layout, tokens: int, follows_a_pass: bool) -> int:
    """Return for how many blocks' inputs an offloaded model finds no room on the GPU."""
    if not _offloads_inputs(job, layout) or not tokens:
        return 0
    model, one = job.trained, block_input(job.trained, tokens)
    taken = _state(job, layout).peak + _fixed(job, layout, tokens) - (0 if follows_a_pass else model.trained_bytes)
    spare = (job.machine.gpu_bytes or 0) - taken - reserved_bytes(one, max(model.expert_layers))
    return max(len(model.blocks) - max(spare, 0) // one, 0)


def _frozen_passes(job: Job, tokens: int) -> int:
    """Return the most that a reference or a teacher takes, which may run while the activations are saved."""
    models = job.models if job.runs_without_adapter else job.models[1:]
    return max((activations.without_gradients(job, model.sizes, tokens) for model in models), default=0)


def _kept_cache(job: Job, layout: Layout) -> int:
    """Return the rollouts' cache if it stays while the model trains, as a compiled model's does on a roomy card."""
    if not (job.is_compiled and (cache := activations.cache(job))):
        return 0
    return cache if cache <= MOST_KEPT_SHARE * ((job.machine.gpu_bytes or 0) - _state(job, layout).peak - cache) else 0


def _fixed(job: Job, layout: Layout, tokens: int) -> int:
    """Return what outlasts a pass: the libraries' workspaces, a kept cache, and the input slots of any CUDA graphs."""
    fixed = _LIBRARY_BYTES + _kept_cache(job, layout)
    if not layout.has_graphs:
        return fixed
    one = block_input(job.trained, min(tokens, job.most_graphed_tokens))
    return fixed + (job.trained.largest_block + _GRAPH_SLOTS * one if job.lengths.vary else 2 * one)


def _pool(job: Job, tokens: int) -> int:
    """Return the memory in which CUDA graphs recompute a block, and which torch does not count as allocated."""
    model, recomputing = job.trained, dataclasses.replace(job, is_checkpointed=True)
    reads_experts_in_place = job.lengths.vary and not model.trained_in_experts  # Those then run outside the graphs.
    one = activations.working_set(recomputing, tokens, with_workspace=not reads_experts_in_place) + model.largest_block
    return 2 * one if job.lengths.vary else one  # A longer shape cannot use the blocks of a shorter one.
