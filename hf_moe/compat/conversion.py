"""The private names by which PyTorch finds, casts and moves a module's tensors. They hold in torch 2.11 to 2.13."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

_IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


class SeesConversions(nn.Module):
    """A module that can act before and after `to`, `cuda`, `bfloat16` and their like."""

    def _around_conversion(self, convert: Callable[[], object]) -> None:
        """Call `convert`, which casts or moves the tensors of this module and of its children."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._around_conversion(partial(super()._apply, fn, recurse))
        return self


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which `module` keeps its own parameters. A write to it runs no hook."""
    return module._parameters


def convert_through(module: nn.Module, around: Callable[..., None] | None) -> None:
    """Have `to`, `cuda` and their like call `around(module, convert, change)` for this module, or with None undo that.

    `change` maps a tensor to its new form, and `convert(change)` applies it to the module's tensors as usual.
    """
    if around is None:
        vars(module).pop("_apply", None)
    else:
        vars(module)["_apply"] = _Conversion(module, around)


def hide_from_ddp(model: nn.Module, keys_of: Callable[[nn.Module], Iterable[str]]) -> None:
    """Have DDP pass over the parameters `keys_of(model)`, as they are when it wraps `model` or a wrapper of it.

    The keys that DDP was told to ignore before are still ignored.
    """
    vars(model)[_IGNORED_BY_DDP] = _IgnoredKeys(model, keys_of, earlier=vars(model).get(_IGNORED_BY_DDP, ()))


class _Attribute:
    """An attribute of a module that refers to it weakly, so that `del` frees the module. A copy refers to the copy."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._function)


class _Conversion(_Attribute):
    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module = self._module()
        self._function(module, partial(type(module)._apply, module, recurse=recurse), fn)
        return module


class _IgnoredKeys(_Attribute):
    # PEFT and torch.compile pass on the attributes of the model that they wrap, but prefix its keys.
    _PREFIXES = ("", "base_model.model.", "_orig_mod.", "_orig_mod.base_model.model.")

    def __init__(self, module: nn.Module, keys_of: Callable[..., Iterable[str]], earlier: Iterable[str]) -> None:
        super().__init__(module, keys_of)
        self._earlier = earlier

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._function, self._earlier)

    def __iter__(self) -> Iterator[str]:
        yield from self._earlier
        yield from (prefix + key for key in self._function(self._module()) for prefix in self._PREFIXES)
