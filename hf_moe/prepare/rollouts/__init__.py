"""Training on an update's rollouts in as few passes as the device holds, under TRL's `GRPOTrainer`.

TRL's loss still sees one micro-batch at a time, so every kind of loss and every logged figure stays as it is. Only the
model's passes are joined: each micro-batch gets its rows of their result.
"""

from hf_moe.prepare.rollouts.trainer import JoinedLoss, join_if_it_pays, joining_obstacle

__all__ = ["JoinedLoss", "join_if_it_pays", "joining_obstacle"]
