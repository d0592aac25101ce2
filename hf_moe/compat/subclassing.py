"""What a subclass of a dense Transformers model must override, of the parts that Transformers keeps private.

These names hold from Transformers 5.17 to 5.27, and from torch 2.11 to 2.13.
"""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar

from torch import distributed, nn
from transformers import PreTrainedConfig, PreTrainedModel


class DenseSubclass(PreTrainedModel):
    """A mixin for a subclass of `dense_class` that replaces its MLPs by hf_moe's layers."""

    dense_class: ClassVar[type[PreTrainedModel]]
    _keep_in_fp32_modules_strict = ("balance_bias",)
    _prepared = False

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        implementation = self.get_correct_experts_implementation(config._experts_implementation)
        config._experts_implementation = "eager"  # a head builds a dense backbone, which refuses any other
        try:
            super().__init__(config, *args, **kwargs)
        finally:
            config._experts_implementation = implementation

    task_loss_function = PreTrainedModel.loss_function.fget  # torch.compile cannot follow super() to a property
    set_task_loss_function = PreTrainedModel.loss_function.fset

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    @classmethod
    def is_custom_code(cls) -> bool:
        """Return False, or loading would pass over a module that fills its children's buffers, as Falcon-H1's does."""
        return False

    @property
    def _is_accelerate_prepared(self) -> bool:
        # An evaluation before training sets this, and accelerate would then skip DDP: each rank would train alone.
        return self._prepared and not (distributed.is_available() and distributed.is_initialized())

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self._prepared = prepared

    def _get_name(self) -> str:
        return self.dense_class.__name__  # Trainer looks this up to decide whether label smoothing shifts the labels

    def _init_weights(self, module: nn.Module) -> None:
        """Initialise the weights of `module` that a checkpoint lacks."""
        if type(module).__module__.startswith("hf_moe.nn") and hasattr(module, "reset_parameters"):
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if not all(getattr(tensor, "_is_hf_initialized", False) for tensor in own):
                module.reset_parameters()  # type: ignore[operator]
        else:
            super()._init_weights(module)


def become(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the class of `module` to a subclass."""
    module.__class__ = cls
    if "_old_forward" in vars(module):  # the hook of a `device_map` holds on to the forward that it wrapped
        vars(module)["_old_forward"] = cls.forward.__get__(module)


def child_or_none(module: nn.Module, name: str) -> nn.Module | None:
    """Return the submodule `name`, if there is one. `getattr` is slow when there is not."""
    return module._modules.get(name)


def are_settled_in(mode: bool, modules: Iterable[nn.Module]) -> bool:
    """Return whether `train(mode)` would do nothing to these `modules`, in a tenth of the time that it takes.

    That is so if they and all modules inside them are in that mode, and none has a `train` of its own.
    """
    pending: list[nn.Module | None] = [*modules]
    for module in pending:
        if module is None:
            continue
        state = vars(module)
        if state.get("training") is not mode or "train" in state or type(module).train is not nn.Module.train:
            return False
        pending += state["_modules"].values()
    return True


def with_children(module: nn.Module, children: dict[str, Any]) -> nn.Module:
    """Return a shallow copy of `module` that has these submodules in place of its own."""
    other = copy.copy(module)
    other._modules = children
    return other


def lookalike(original: type, bases: tuple[type, ...], **members: Any) -> Any:
    """Make a class with the name and module of `original`, by which Transformers finds a model's source."""
    return type(original.__name__, bases, {"__module__": original.__module__, **members})
