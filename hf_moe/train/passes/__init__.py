"""Taking an update's micro-batches in as few passes as the device holds.

An update is a set of examples. How it is cut into passes changes its time and its memory, but not its gradient: the
task's loss is a sum over the examples, and the routers' losses are still taken for each micro-batch.
"""

from hf_moe.train.passes.sizing import PassSize, plan_passes
from hf_moe.train.passes.trainer import JoinedPasses, saved_limit

__all__ = ["JoinedPasses", "PassSize", "plan_passes", "saved_limit"]
