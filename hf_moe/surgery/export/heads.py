"""Exporting an adapter that has put a new head on its base, as that of a reward model has."""

from hf_moe.storage.bases import Base
from hf_moe.storage.loading import empty_model, read_config
from hf_moe.storage.rewriting.stored_model import StoredModel


def without_old_head(source: StoredModel, base: Base) -> StoredModel:
    """Return `source` without the weights that the base's own class loads, and the adapter's class does not.

    Weights that neither class knows, such as a prediction layer's, stay.
    """
    place = base.name_or_path, base.revision
    as_saved = StoredModel.open(*place, empty_model(read_config(*place)))
    old_head = {*source.unknown} - {*as_saved.unknown}
    weights = {key: weight for key, weight in source.weights.items() if key not in old_head}
    return StoredModel(source.checkpoint, weights, source.model, source.quantization)
