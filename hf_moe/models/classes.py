"""Where models that release 0.1.0 pickled look for their classes."""

from hf_moe.modeling import classes


def __getattr__(name: str) -> type:
    return getattr(classes, name)
