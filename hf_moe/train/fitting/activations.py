"""Estimates of what the parts of one pass take on the device, in bytes. The factors are fitted to peaks on an H200."""

from typing import NamedTuple

from hf_moe.kernels.cuda.generations import GENERATIONS
from hf_moe.kernels.ops.ffn import MOST_SAVED_PIECES, PIECE_TOKENS
from hf_moe.prepare.compiling.decoding_cache import cache_capacity
from hf_moe.prepare.losses.chunked_loss import rows_of_a_chunk
from hf_moe.prepare.memory import GIB
from hf_moe.train.fitting.job import Job
from hf_moe.train.fitting.sizes import Block, ModelSizes


class _Costs(NamedTuple):
    """The two figures that compiling changes."""

    saved_by_norms: int
    """The bytes that a block's norms save for each value of its input. They work in float32."""
    logit: int
    """The bytes that the cross-entropy takes for each logit of a chunk."""


_EAGER, _COMPILED = _Costs(saved_by_norms=22, logit=14), _Costs(saved_by_norms=12, logit=4)
_VALUES_FOR_AN_OUTPUT = 2  # Queries, keys and their like are there as a linear layer gives them, and once changed.
_TRANSIENT_INPUTS = 6  # Gradients and other values that last only while a block runs, in tensors like its input.
_INPUTS_BESIDE_THE_BLOCKS = 3  # The embeddings, and the last norm's input and output.
_SCORE_BYTES = 8  # Eager attention saves its softmax in float32 and in 16 bits.
_TRL_TOKENS, _TRL_CLASSES = 4096, 32768  # TRL takes the logits in tiles of this size.
_DIVERGENCE_BYTES, _DIVERGENCE_LOGIT_BYTES = GIB, 32  # Distillation holds eight chunks of logits in float32.


def block_input(model: ModelSizes, tokens: int) -> int:
    """Return the size of what enters one block."""
    return tokens * model.hidden * model.itemsize


def saved(job: Job, tokens: int) -> int:
    """Return what the forward pass keeps for the backward pass."""
    model = job.trained
    if job.is_checkpointed:
        return (len(model.blocks) + _INPUTS_BESIDE_THE_BLOCKS) * block_input(model, tokens)
    return sum(count * _saved_by_block(job, block, tokens) for block, count in model.kinds_of_block.items())


def working_set(job: Job, tokens: int, with_workspace: bool = True) -> int:
    """Return what the backward pass of one block takes, with its recomputation and its experts' workspace."""
    model = job.trained

    def of_block(block: Block) -> int:
        recomputed = _saved_by_block(job, block, tokens) if job.is_checkpointed else 0
        gathered = 2 * block.dense_weights * model.itemsize if job.expert_ranks > 1 else 0  # FSDP fetches one ahead.
        workspace = _workspace(job, model, block, tokens, in_backward=True) if with_workspace else 0
        return recomputed + _TRANSIENT_INPUTS * block_input(model, tokens) + gathered + workspace

    return max(map(of_block, model.kinds_of_block))


def without_gradients(job: Job, model: ModelSizes, tokens: int) -> int:
    """Return what one block of `model` takes in a pass that saves nothing."""

    def of_block(block: Block) -> int:
        outputs = _VALUES_FOR_AN_OUTPUT * tokens * block.outputs * job.itemsize
        return max(outputs, _workspace(job, model, block, tokens, in_backward=False))

    return _TRANSIENT_INPUTS * block_input(model, tokens) + max(map(of_block, model.kinds_of_block), default=0)


def loss(job: Job, tokens: int) -> int:
    """Return what the head and the loss take."""
    model = job.trained
    match job.head:
        case None:
            return 0
        case "cross_entropy":
            least_rows = model.hidden if job.is_compiled and model.trains_head else 0
            rows = min(tokens, max(rows_of_a_chunk(tokens, model.vocabulary), least_rows))
            logits = rows * model.vocabulary * _costs(job).logit
        case "divergence":
            logits = min(_DIVERGENCE_BYTES, tokens * model.vocabulary * _DIVERGENCE_LOGIT_BYTES)
        case "log_probabilities":
            logits = min(tokens, _TRL_TOKENS) * min(model.vocabulary, _TRL_CLASSES) * job.itemsize
    # A head that trains is copied, and its gradient is summed over the chunks.
    head_weights = 2 * model.vocabulary * model.hidden * job.itemsize if model.trains_head else 0
    return logits + head_weights + 3 * block_input(model, tokens)  # Its input is copied, selected and has a gradient.


def cache(job: Job) -> int:
    """Return the size of the rollouts' cache."""
    if job.generation is None:
        return 0
    return _keys_and_values(job, job.generation.rows * cache_capacity(job.lengths.longest_sequence))


def rollouts(job: Job) -> int:
    """Return what the rollouts take: their cache, and one block while it reads their prompts."""
    if job.generation is None:
        return 0
    rows, prompts, new_tokens = job.generation
    prompt = job.lengths.longest_sequence - new_tokens
    if not job.is_compiled:
        return cache(job) + without_gradients(job, job.trained, rows * prompt)
    tokens = prompts * prompt  # A compiled model reads each distinct prompt once, into a cache of its own.
    return cache(job) + _keys_and_values(job, tokens) + without_gradients(job, job.trained, tokens)


def _keys_and_values(job: Job, tokens: int) -> int:
    values = sum(count * block.cached_values for block, count in job.trained.kinds_of_block.items())
    return tokens * values * job.itemsize


def _saved_by_block(job: Job, block: Block, tokens: int) -> int:
    model = job.trained
    scores = _SCORE_BYTES * model.attention_heads * job.lengths.longest_sequence if job.has_eager_attention else 0
    nbytes = tokens * (_costs(job).saved_by_norms * model.hidden + scores)
    values = tokens * _VALUES_FOR_AN_OUTPUT * block.outputs
    if block.routed is not None:
        pieces = _count_pieces(model, tokens)
        values += (tokens if pieces <= MOST_SAVED_PIECES else tokens // pieces) * block.routed.top_k * block.routed.wide
    if job.itemsize != model.itemsize:  # Autocast's copies of the weights are saved too.
        values += block.dense_weights if model.expert_format else block.weights // job.expert_ranks
    return nbytes + values * job.itemsize


def _workspace(job: Job, model: ModelSizes, block: Block, tokens: int, in_backward: bool) -> int:
    """Return what the experts take during one call: their sorted rows, and one projection if they dequantize it."""
    if (routed := block.routed) is None:
        return 0
    rows, experts = tokens // _count_pieces(model, tokens) * routed.top_k, routed.count // job.expert_ranks
    values = rows * (routed.inner + routed.hidden + (routed.wide if in_backward else 0))
    if model.expert_format is not None and not GENERATIONS[job.machine.card.kernels].decodes(rows, experts):
        values += experts * routed.wide * routed.hidden
    return values * job.itemsize


def _count_pieces(model: ModelSizes, tokens: int) -> int:
    """Frozen experts take a long row in pieces. A joined pass counts as one, so that a longer one never takes less."""
    return tokens // PIECE_TOKENS if tokens > 2 * PIECE_TOKENS and not model.trained_in_experts else 1


def _costs(job: Job) -> _Costs:
    return _COMPILED if job.is_compiled else _EAGER
