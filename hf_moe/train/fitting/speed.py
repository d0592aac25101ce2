"""The time of an update, estimated just well enough to say which of two layouts is the faster.

Three things run side by side, and the slowest sets the pace: the host launches kernels, the GPU computes, and streamed
experts cross the link. So streaming costs next to nothing until it outlasts the other two, while each further pass
costs the host's time and the link's again.
"""

from statistics import fmean

from hf_moe.prepare.compiling.blocks import MOST_GRAPHED_TOKENS
from hf_moe.train.fitting.job import Job
from hf_moe.train.fitting.layout import Layout, Placement
from hf_moe.train.fitting.memory import input_bytes_on_host
from hf_moe.train.passes.joining import count_passes

# The seconds of one block's forward pass, however few its tokens. Its backward pass takes twice as long.
_LAUNCHING_EAGERLY, _LAUNCHING_COMPILED, _LAUNCHING_A_GRAPH = 5e-3, 3.5e-3, 0.5e-3
_LEAST_ON_THE_GPU = 0.5e-3
_SLOWDOWN_BESIDE_A_COPY = 0.04


def seconds_of_an_update(job: Job, layout: Layout, most_tokens: int) -> float:
    """Return the mean time of an update of `job`, whose passes join micro-batches up to `most_tokens`."""
    passes = fmean(count_passes(update, most_tokens) for update in job.lengths.updates)
    tokens = fmean(map(sum, job.lengths.updates)) / passes
    (trained, *frozen), card = layout.placements, job.machine.card
    launching = _LAUNCHING_COMPILED if job.is_compiled else _LAUNCHING_EAGERLY
    if layout.has_graphs and tokens <= job.most_graphed_tokens:
        launching = _LAUNCHING_A_GRAPH

    def sweep(placement: Placement, launching: float, work: int = 1) -> float:
        """Return the time to go through a model's blocks once, with `work` times that of a forward pass in each."""
        blocks = placement.model.sizes.blocks
        operations = 2 * tokens * sum(block.active_weights for block in blocks)
        computing = len(blocks) * _LEAST_ON_THE_GPU + operations / card.operations_per_second
        copying = placement.streamed_bytes / card.link_bytes_per_second
        return max(work * len(blocks) * launching, work * computing + _SLOWDOWN_BESIDE_A_COPY * copying, copying)

    seconds = (1 + job.runs_without_adapter) * sweep(trained, launching) + sweep(trained, launching, work=2)
    seconds += sum(sweep(placement, _LAUNCHING_EAGERLY) for placement in frozen)
    if tokens <= MOST_GRAPHED_TOKENS:  # A longer pass is bound by the GPU, and hides these copies behind its work.
        seconds += _moving_inputs(job, layout, max(most_tokens, job.lengths.longest_micro_batch))
    return passes * seconds + _streaming_in_rollouts(job, trained)


def _moving_inputs(job: Job, layout: Layout, most_tokens: int) -> float:
    """Return the mean time of a pass's copies of the block inputs that have no room on the GPU, out and back."""
    nbytes = fmean(input_bytes_on_host(job, layout, min(tokens, most_tokens)) for tokens in job.lengths.usual_updates)
    return 2 * nbytes / job.machine.card.link_bytes_per_second


def _streaming_in_rollouts(job: Job, trained: Placement) -> float:
    """Each step of decoding reads the streamed experts that its rows have chosen, with no work to hide that behind."""
    if job.generation is None:
        return 0.0
    routed = next(block.routed for block in job.trained.blocks if block.routed)
    chosen_share = 1 - (1 - routed.top_k / routed.count) ** job.generation.rows
    return job.generation.new_tokens * chosen_share * trained.streamed_bytes / job.machine.card.link_bytes_per_second
