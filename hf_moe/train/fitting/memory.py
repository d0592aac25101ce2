"""The memory that a job takes on its device. Weights and the optimizer's state are arithmetic, the rest an estimate."""

import dataclasses
from typing import NamedTuple

from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.ops.ffn import PIECE_TOKENS
from hf_moe.prepare.compiling.block_graphs import SPARE_MEMORY_IN_ACTIVATIONS
from hf_moe.prepare.compiling.decoding_cache import cache_capacity
from hf_moe.prepare.compiling.decoding_steps import MOST_KEPT_SHARE
from hf_moe.prepare.losses.chunked_loss import CHUNKS, LEAST_CHUNK
from hf_moe.prepare.memory import GIB
from hf_moe.prepare.offload.block_inputs import reserved_bytes
from hf_moe.train.fitting.job import Job
from hf_moe.train.fitting.layout import Layout
from hf_moe.train.fitting.lengths import LongestPasses
from hf_moe.train.fitting.sizes import Block, ModelSizes


class _Costs(NamedTuple):
    """What a block holds for a token beside its experts' rows, and what a logit takes."""

    saved_bytes: int
    """Saved by norms for the backward pass, for each of the model's H values. Norms work in float32."""
    saved_outputs: float
    """Saved queries, keys, values and their like, for each value that the block's linear layers give."""
    transient_inputs: int
    """Gradients and other values that last only while the block runs, in tensors like its input."""
    logit_bytes: int


_EAGER, _COMPILED = _Costs(22, 2, 6, 12), _Costs(12, 2, 6, 4)
_SCORE_BYTES = 8  # Eager attention saves its softmax in float32 and in 16 bits.
_TRL_LOGITS = 4096, 32768  # TRL takes the logits in tiles of so many tokens and classes.
_DIVERGENCE_BYTES = GIB  # Distillation holds about eight chunks of logits, each of 128 MiB.
_GRAPHED_LENGTHS = 16  # About so many lengths of row recur, and each keeps a slot for an input and for a gradient.
_MOMENTS = {"sgd": 0, "adafactor": 0, "lion_32bit": 1, "rmsprop": 1, "adagrad": 1}  # The others keep two.
_LIBRARY_BYTES = GIB // 16  # cuBLAS's workspaces and the like.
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
    to_capture = SPARE_MEMORY_IN_ACTIVATIONS * _block_input(job.trained, graphed) + 2 * _largest_block(job.trained)
    return max(room + _working_set(job, graphed), at_rest + to_capture)  # The graphs' pool holds one working set.


def host_bytes_of(job: Job, layout: Layout, tokens: int) -> int:
    """Return what `layout` takes of the host's memory, in a pass of so many `tokens`. Each rank has its own copy."""
    inputs = _inputs_on_host(job, layout, tokens, job.lengths.micro_batches > 1) * _block_input(job.trained, tokens)
    while_loading = int(_LOADING_SHARE * layout.streamed_bytes)
    return (layout.streamed_bytes + max(inputs, while_loading)) * job.machine.ranks_on_host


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
    gradients, block = job.trained.trained_bytes // job.expert_ranks, _working_set(job, tokens)
    saved = _saved(job, tokens) - inputs_on_host * _block_input(job.trained, tokens)
    at_the_head = saved + max(_head(job, tokens), _frozen_passes(job, tokens))
    if follows_a_pass:
        in_the_pass = gradients + max(at_the_head, saved + block)
    else:
        in_the_pass = max(at_the_head, max(saved, gradients) + block)
    in_the_step = gradients * (2 if job.optimizer == "adamw_torch" else 1)  # Unfused, it takes a copy of one moment.
    most = _fixed(job, layout, tokens) + max(in_the_pass, in_the_step, _generation(job) - _kept_cache(job, layout))
    return _state(job, layout)._replace(activations=most - gradients)


def _offloads_inputs(job: Job, layout: Layout) -> bool:
    return job.is_checkpointed and layout.placements[0].streamed_layers > 0 and job.machine.gpu_bytes is not None


def _inputs_on_host(job: Job, layout: Layout, tokens: int, follows_a_pass: bool) -> int:
    """Return for how many blocks' inputs an offloaded model finds no room on the GPU."""
    if not _offloads_inputs(job, layout) or not tokens:
        return 0
    model, one = job.trained, _block_input(job.trained, tokens)
    taken = _state(job, layout).peak + _fixed(job, layout, tokens) - (0 if follows_a_pass else model.trained_bytes)
    spare = (job.machine.gpu_bytes or 0) - taken - reserved_bytes(one, max(model.expert_layers))
    return max(len(model.blocks) - max(spare, 0) // one, 0)


def _saved(job: Job, tokens: int) -> int:
    """Return what the forward pass keeps for the backward pass."""
    model = job.trained
    if job.is_checkpointed:
        return (len(model.blocks) + 2) * _block_input(model, tokens)
    return sum(count * _saved_by_block(job, model, block, tokens) for block, count in model.kinds_of_block.items())


def _working_set(job: Job, tokens: int) -> int:
    """Return what the backward pass of one block takes, with the block's recomputation."""
    model = job.trained

    def of_block(block: Block) -> int:
        recomputed = _saved_by_block(job, model, block, tokens) if job.is_checkpointed else 0
        transient = _costs(job).transient_inputs * _block_input(model, tokens)
        if (routed := block.routed) is not None:
            in_pieces = tokens > 2 * PIECE_TOKENS and job.has_adapter
            piece = tokens // (tokens // PIECE_TOKENS) if in_pieces else tokens
            transient += piece * routed.top_k * (routed.wide + routed.inner + routed.hidden) * job.itemsize
        gathered = 2 * block.dense_weights * model.itemsize if job.expert_ranks > 1 else 0  # FSDP fetches one ahead.
        return recomputed + transient + _dequantized(job, model, block, tokens) + gathered

    return max(map(of_block, model.kinds_of_block))


def _saved_by_block(job: Job, model: ModelSizes, block: Block, tokens: int) -> int:
    costs = _costs(job)
    values = costs.saved_outputs * block.outputs + (block.routed.top_k * block.routed.wide if block.routed else 0)
    scores = _SCORE_BYTES * model.attention_heads * job.lengths.longest_sequence if job.has_eager_attention else 0
    for_a_token = costs.saved_bytes * model.hidden + values * job.itemsize + scores
    plain_weights = block.dense_weights if model.expert_format else block.weights // job.expert_ranks
    casts = plain_weights * job.itemsize if job.itemsize != model.itemsize else 0  # Autocast's copies are saved too.
    return int(tokens * for_a_token) + casts


def _dequantized(job: Job, model: ModelSizes, block: Block, tokens: int) -> int:
    """Return the workspace into which a long pass expands one projection of quantized experts."""
    if (routed := block.routed) is None or model.expert_format is None:
        return 0
    if GENERATIONS[job.machine.card.kernels].decodes(tokens * routed.top_k, routed.count // job.expert_ranks):
        return 0
    return routed.count // job.expert_ranks * routed.wide * routed.hidden * job.itemsize


def _without_gradients(job: Job, model: ModelSizes, tokens: int) -> int:
    """Return what one block of `model` takes in a pass that saves nothing."""

    def of_block(block: Block) -> int:
        rows = block.routed.top_k * (block.routed.inner + block.routed.hidden) if block.routed else 0
        values = max(rows, 3 * block.outputs) + _EAGER.transient_inputs * model.hidden
        return int(tokens * values * job.itemsize) + _dequantized(job, model, block, tokens)

    return max(map(of_block, model.kinds_of_block), default=0)


def _frozen_passes(job: Job, tokens: int) -> int:
    """Return the most that a reference or a teacher takes, which may run while the activations are saved."""
    models = [model.sizes for model in job.models[not job.runs_without_adapter :]]
    return max((_without_gradients(job, model, tokens) for model in models), default=0)


def _head(job: Job, tokens: int) -> int:
    """Return what the loss takes."""
    model = job.trained
    if job.head is None:
        return 0
    # A head that trains is copied, and its gradient is summed over the chunks.
    head_weights = 2 * model.vocabulary * model.hidden * job.itemsize if model.trains_head else 0
    if job.head == "cross_entropy":
        least_rows = max(LEAST_CHUNK // model.vocabulary, model.hidden * (job.is_compiled and model.trains_head))
        logits = min(tokens, max(tokens // CHUNKS, least_rows)) * model.vocabulary * _costs(job).logit_bytes
    elif job.head == "divergence":
        logits = min(_DIVERGENCE_BYTES, 8 * tokens * model.vocabulary * 4)
    else:
        most_tokens, most_classes = _TRL_LOGITS
        logits = min(tokens, most_tokens) * min(model.vocabulary, most_classes) * job.itemsize
    return logits + head_weights + 4 * _block_input(model, tokens)


def _cache(job: Job) -> int:
    rows = 0 if job.generation is None else job.generation.rows
    return _keys_and_values(job, rows * cache_capacity(job.lengths.longest_sequence))


def _keys_and_values(job: Job, tokens: int) -> int:
    values = sum(count * block.cached_values for block, count in job.trained.kinds_of_block.items())
    return tokens * values * job.itemsize


def _kept_cache(job: Job, layout: Layout) -> int:
    """Return the rollouts' cache if it stays while the model trains, as a compiled model's does on a roomy card."""
    if not (job.is_compiled and (cache := _cache(job))):
        return 0
    return cache if cache <= MOST_KEPT_SHARE * ((job.machine.gpu_bytes or 0) - _state(job, layout).peak - cache) else 0


def _generation(job: Job) -> int:
    """Return what the rollouts take: their cache, and one block while it reads their prompts."""
    if job.generation is None:
        return 0
    rows, prompts, new_tokens = job.generation
    prompt = job.lengths.longest_sequence - new_tokens
    if not job.is_compiled:
        return _cache(job) + _without_gradients(job, job.trained, rows * prompt)
    tokens = prompts * prompt  # A compiled model reads each distinct prompt once, into a cache of its own.
    return _cache(job) + _keys_and_values(job, tokens) + _without_gradients(job, job.trained, tokens)


def _fixed(job: Job, layout: Layout, tokens: int) -> int:
    """Return what outlasts a pass: the libraries' workspaces, a kept cache, and the input slots of any CUDA graphs."""
    fixed = _LIBRARY_BYTES + _kept_cache(job, layout)
    if not layout.has_graphs:
        return fixed
    slots = 2 * _block_input(job.trained, min(tokens, job.most_graphed_tokens))
    if job.lengths.vary:
        slots = _largest_block(job.trained) + _GRAPHED_LENGTHS * slots * 2 // 3  # Most are shorter than the longest.
    return fixed + slots


def _block_input(model: ModelSizes, tokens: int) -> int:
    return tokens * model.hidden * model.itemsize


def _largest_block(model: ModelSizes) -> int:
    return max(block.nbytes for block in model.kinds_of_block)


def _costs(job: Job) -> _Costs:
    return _COMPILED if job.is_compiled else _EAGER
