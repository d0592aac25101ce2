"""Fitting a run to its GPU before any weight is read: which experts stay there, and how long a pass is.

A `Job` holds the sizes of a run's models and of its updates, and the memory that its `Machine` has free.
`memory.py` and `speed.py` estimate what a layout of the job would take, and `fit` chooses the fastest layout
that has room.
"""

from hf_moe.train.fitting.choice import Fit, fit
from hf_moe.train.fitting.job import Job, describe_job
from hf_moe.train.fitting.lengths import Sample
from hf_moe.train.fitting.machine import Machine

__all__ = ["Fit", "Job", "Machine", "Sample", "describe_job", "fit"]
