"""Reading from the call stack what Transformers, PEFT and TRL do not tell a model.

The names of functions and arguments here hold in Transformers 5.17 to 5.27, PEFT 0.21 to 0.22 and TRL 1.20 to 1.21.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_VLLM_SYNC = {"_iter_named_params", "_iter_vllm_named_params", "update_model_params"}


def running_trainer() -> Any:
    """Return the Trainer that this thread is building or training, or None.

    One that has yet to build its Accelerator does not count.
    """
    # The module is slow to import, and there is no Trainer without it.
    cls = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if cls is None:
        return None

    def trainer_in(frame: FrameType) -> Any:
        values = frame.f_locals.values() if frame.f_code.co_name in ("__init__", "train") else ()
        return next((value for value in values if isinstance(value, cls) and hasattr(value, "is_fsdp_enabled")), None)

    frame = _innermost(lambda frame: trainer_in(frame) is not None)
    return frame and trainer_in(frame)


def model_was_given_labels() -> bool:
    """Return whether the innermost running `forward` that takes `labels` has some.

    Transformers tells a head nothing of the labels, and PEFT calls a model's `forward` directly, past its hooks.
    """
    frame = _innermost(lambda frame: frame.f_code.co_name == "forward" and "labels" in frame.f_code.co_varnames)
    return frame is not None and frame.f_locals.get("labels") is not None


def config_with_all_linear() -> Any:
    """Return the PEFT config whose "all-linear" is being replaced by the names of `nn.Linear` layers, or None.

    Afterwards nothing shows that it was asked for. For the types whose experts PEFT adds itself, this is None.
    """
    frame = _innermost(lambda frame: frame.f_code.co_name == "_maybe_include_all_linear_layers")
    if frame is None or frame.f_back is None or frame.f_back.f_code.co_name != "inject_adapter":
        return None
    return frame.f_locals["peft_config"]


def trl_is_syncing_weights() -> bool:
    """Return whether TRL is collecting the model's parameters to send them to vLLM."""

    def syncs(frame: FrameType) -> bool:
        return frame.f_code.co_name in _VLLM_SYNC and frame.f_globals.get("__name__", "").startswith("trl.")

    return _innermost(syncs) is not None


def _innermost(matches: Callable[[FrameType], bool]) -> FrameType | None:
    # A frame that held itself would keep every caller's locals, such as gradients, until a garbage collection.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not matches(frame):
        frame = frame.f_back
    return frame
