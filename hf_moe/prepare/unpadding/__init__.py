"""Running a padded or packed batch through a model's blocks as one row without padding.

Hooks on the backbone lay the batch's real tokens out in a row, and put the results back in the batch's shape. Callers
see no difference, except that the results at padded positions are zero. So padding is dropped only from a call whose
labels show that its loss reads none of those positions.
"""

from hf_moe.prepare.unpadding.eligibility import unpadding_obstacle
from hf_moe.prepare.unpadding.hooks import drops_padding, skips_padding, use_unpadding, watch_labels, watch_trainer
from hf_moe.prepare.unpadding.pictures import picture_obstacle

__all__ = [
    "drops_padding",
    "picture_obstacle",
    "skips_padding",
    "unpadding_obstacle",
    "use_unpadding",
    "watch_labels",
    "watch_trainer",
]
