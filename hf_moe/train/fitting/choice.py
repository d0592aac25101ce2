"""Choosing the fastest layout of a job for which its machine has room."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from hf_moe.train.fitting.job import Job
from hf_moe.train.fitting.layout import Layout, layouts_of
from hf_moe.train.fitting.memory import Memory, host_bytes_of, peak_of, room_for
from hf_moe.train.fitting.refusals import check_can_offload, too_little_memory
from hf_moe.train.fitting.speed import seconds_of_an_update
from hf_moe.train.passes import PassSize

_STEP = 64
_WORTH_OFFLOADING = 1.15
"""A job that has room to stay resident is offloaded only if it would otherwise take this many times as long."""
_USABLE_SHARE_OF_HOST_MEMORY = 0.5  # Running out of it kills the process, where on a GPU the pass is tried again.


@dataclass(frozen=True)
class Fit:
    """How a job is to run.

    Attributes:
        job: What runs, and where.
        layout: Where its experts are.
        passes: How its updates are cut into passes.
        is_tight: Whether even its leanest layout leaves less to spare than the estimate may be wrong by.
        refusal: Why it cannot run at all, with what would help.
    """

    job: Job
    layout: Layout
    passes: PassSize
    is_tight: bool = False
    refusal: str | None = None

    @property
    def memory(self) -> Memory:
        """What the job holds on its device at its peak."""
        return peak_of(self.job, self.layout, self.job.lengths.longest_passes(self.passes.most_tokens))

    def keep_gib(self, kind: str) -> float | None:
        """Return the `keep_gib` with which to offload the model of this `kind`, or None if it stays resident."""
        return next((place.keep_gib for place in self.layout.placements if place.model.kind == kind), None)


class _Option(NamedTuple):
    layout: Layout
    passes: PassSize


def fit(job: Job, passes: PassSize, offload: bool | Literal["auto"], saved_tokens: int | None = None) -> Fit:
    """Choose where the experts of `job` are, and how long its passes may be.

    Args:
        job: The run's work and its machine.
        passes: Its passes if memory were no object. A limit that the recipe has not set may be lowered.
        offload: The recipe's `offload_experts`.
        saved_tokens: The limit of the run that this one resumes. It is kept if it still fits, so that the run takes
            the passes of an unbroken one.
    """
    allowed = _allowed_layouts(job, offload)
    if job.sharded_by:
        return Fit(job, allowed[0], passes)
    layouts = [layout for layout in allowed if _host_has_room(job, layout, job.lengths.longest_micro_batch)]
    leanest = min(layouts or allowed, key=lambda layout: layout.resident_bytes)

    is_adjustable = passes.most_tokens is not None and not passes.is_asked
    if is_adjustable and saved_tokens is not None:
        resumed = Fit(job, leanest, passes.up_to(saved_tokens, "as before the run was stopped"))
        if resumed.memory.peak <= _capacity(job):
            passes, is_adjustable = resumed.passes, False
    if job.most_graphed_tokens:
        layouts = [layout._replace(has_graphs=has_graphs) for layout in layouts for has_graphs in (True, False)]

    options = list((_with_longest_passes if is_adjustable else _with_room_for)(job, layouts, passes))
    if options:
        return Fit(job, *min(options, key=partial(_cost, job)))  # Among equals the first wins, which streams least.
    passes = passes.up_to(0, "since memory is short") if is_adjustable else passes
    return Fit(job, leanest, passes, is_tight=True, refusal=too_little_memory(job, allowed))


def _allowed_layouts(job: Job, offload: bool | Literal["auto"]) -> list[Layout]:
    layouts = list(layouts_of(job))
    if offload is True:
        check_can_offload(job)
        return layouts[-1:]
    return layouts if offload and job.machine.gpu_bytes is not None else layouts[:1]


def _capacity(job: Job) -> int:
    machine = job.machine
    if machine.gpu_bytes is not None:
        return machine.gpu_bytes
    return int(_USABLE_SHARE_OF_HOST_MEMORY * machine.host_bytes / machine.ranks_on_host)


def _host_has_room(job: Job, layout: Layout, tokens: int) -> bool:
    return host_bytes_of(job, layout, tokens) <= job.machine.host_bytes


def _lacks_room(job: Job, layout: Layout, tokens: int) -> bool:
    return room_for(job, layout, tokens) > _capacity(job) or not _host_has_room(job, layout, tokens)


def _with_room_for(job: Job, layouts: list[Layout], passes: PassSize) -> Iterator[_Option]:
    """Yield each of the `layouts` that has room for these `passes`."""
    tokens = max(job.lengths.longest_passes(passes.most_tokens))
    return (_Option(layout, passes) for layout in layouts if not _lacks_room(job, layout, tokens))


def _with_longest_passes(job: Job, layouts: list[Layout], passes: PassSize) -> Iterator[_Option]:
    """Yield each of the `layouts` that has room for one micro-batch, with `passes` cut to the room that it has."""
    limits = range(0, (passes.most_tokens or 0) + 1, _STEP)
    for layout in layouts:
        if not _lacks_room(job, layout, job.lengths.longest_micro_batch):
            first_too_long = bisect_left(limits, True, key=partial(_lacks_room, job, layout))
            yield _Option(layout, passes.up_to(limits[first_too_long - 1]))


def _cost(job: Job, option: _Option) -> float:
    seconds = seconds_of_an_update(job, option.layout, option.passes.most_tokens or 0)
    return seconds * (_WORTH_OFFLOADING if option.layout.streamed_bytes else 1)
