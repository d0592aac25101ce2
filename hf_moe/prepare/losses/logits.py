"""Logits that get their values only when they are read, so that a cross-entropy can take them a chunk at a time.

In float32 and with their gradient, the logits of a long batch take more memory than the rest of a training step.

Only the values are put off. Autograd sees an ordinary tensor, and so views, writes in place, hooks and checkpoints
behave as they do on any other. The first read gives that same tensor its memory.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from hf_moe.compat.lazy_tensors import (
    BASE_OF_VIEW,
    CAST,
    call_kernel,
    call_operator,
    give_memory,
    is_fsdp_hook,
    leaves,
    without_memory,
)
from hf_moe.prepare.losses import chunked_loss
from hf_moe.prepare.losses.chunked_loss import HeadCall, Labels
from hf_moe.prepare.losses.steps import Step

aten = torch.ops.aten

# What Transformers does between the head and the loss: casts, scalings, soft caps and reshapes. First by the names
# that Python calls, then by the operators that those come down to.
_DEFERRED_FUNCTIONS = {"float", "mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh"}
_DEFERRED_FUNCTIONS |= {"view", "reshape", "contiguous"}
_ELEMENTWISE_OPERATORS = {CAST, aten.mul.Tensor, aten.div.Tensor, aten.tanh.default, aten.clone.default}
_VIEW_OPERATORS = {aten.view.default, aten.detach.default}

_METADATA = {"size", "dim", "numel", "is_floating_point", "shape", "dtype", "device", "ndim", "is_cuda"}
_METADATA |= {"requires_grad", "retains_grad", "grad_fn", "is_leaf", "__len__", BASE_OF_VIEW}
_ACCESS_TO_GRADIENT = {"register_hook", "retain_grad", "grad"}
_REFUSE_SUBCLASSES = {"numpy", "tolist", "__array__", "__deepcopy__", "__reduce_ex__", "__repr__", "__dlpack__"}

_CHANGED_WEIGHT = (
    "The frozen head's weight was changed after the forward pass, whose logits are computed only now. "
    "Take logits.clone() before you change it."
)


class _GradientReaders:
    """Tracks whether anyone wants the gradient of a head's logits, or of a lazy tensor that was made from them."""

    def __init__(self) -> None:
        self.announced = False
        self.tensors: list[weakref.ref[Tensor]] = []

    def exist(self) -> bool:
        # `backward(inputs=...)` announces nothing, but it does set `retains_grad`.
        return self.announced or any(getattr(tensor(), "retains_grad", False) for tensor in self.tensors)


@dataclass
class _Values:
    """The values of a lazy tensor and of its views: the result of a head's `call`, after some elementwise `steps`."""

    call: HeadCall
    weight_checksum: Tensor | None
    """Set if the weight is the model's own and no copy."""
    steps: tuple[Step, ...] = ()
    readers: _GradientReaders = field(default_factory=_GradientReaders)
    computed: Tensor | None = None

    @torch.no_grad()
    def read(self) -> Tensor:
        if self.computed is None:
            if self.weight_has_changed():
                raise RuntimeError(_CHANGED_WEIGHT)
            self.computed = chunked_loss.all_logits(self.steps, *self.call.operands).contiguous()
        return self.computed

    def weight_has_changed(self) -> Tensor:
        """Return a boolean on the device, so that the caller chooses when to wait for it."""
        if self.weight_checksum is None:
            return self.call.x.new_zeros((), dtype=torch.bool)
        return (self.weight_checksum != _checksum(self.call.weight)).any()


def _checksum(weight: Tensor) -> Tensor:
    """Return the bits of the sums of the weight's rows. Unlike its version counter, they see writes to `.data`."""
    with torch.autocast(weight.device.type, enabled=False):
        return weight.sum(1).view(torch.uint8)


class LazyLogits(Tensor):
    """A head's result. Casts, reshapes, scalings and soft caps are put off, and any other use computes the values."""

    _contents: _Values
    _has_memory = False
    _has_plain_graph = False
    """Whether autograd would take its gradient to the head through exactly the steps that `_contents` lists."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs, (first, *rest) = kwargs or {}, args or (None,)
        if name in _METADATA or (name == "register_hook" and is_fsdp_hook(*rest)):
            return call_operator(func, *args, **kwargs)
        if _is_unread(first):
            # DDP clones a model's outputs inside an autograd function. Anyone else clones them to keep the values.
            can_wait = name in _DEFERRED_FUNCTIONS or (name == "clone" and _is_inside_autograd_function(first))
            if can_wait and not kwargs and all(isinstance(arg, int | float) for arg in rest):
                result = call_operator(func, *args)
                if isinstance(result, cls) and result is not first:
                    result._has_plain_graph = first._has_plain_graph and torch.is_grad_enabled()
                return result
            if func is functional.cross_entropy and _can_take_chunks(*args, **kwargs):
                return _cross_entropy(first, rest[0], kwargs["ignore_index"], kwargs["reduction"])
        for lazy in _read_all(args, kwargs):
            lazy._contents.readers.announced |= name in _ACCESS_TO_GRADIENT
        if name in _REFUSE_SUBCLASSES:
            args = call_operator(aten.alias, first), *rest
        return call_operator(func, *args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, (first, *rest) = kwargs or {}, args or (None,)
        # A view must be an inference tensor exactly if its base is one.
        if _is_unread(first) and call_kernel(Tensor.is_inference, first) == torch.is_inference_mode_enabled():
            if func.overloadpacket in (aten.to, aten.reshape):  # inference mode does not decompose them
                return call_operator(func.decompose, *args, **kwargs)
            if (result := _defer(func, first, tuple(rest), kwargs)) is not None:
                return result
        _read_all(args, kwargs)
        return call_kernel(func, *args, **kwargs)


def lazy_logits(call: HeadCall, shares_weight: bool) -> Tensor:
    """Return the result of a head's `call`, without computing it. `shares_weight` says that its weight is no copy."""
    logits = _LazyLinear.apply(_Values(call, _checksum(call.weight) if shares_weight else None), *call.operands)
    logits._has_plain_graph = True
    return logits


def _new_lazy(values: _Values, like: Tensor) -> LazyLogits:
    lazy = without_memory(LazyLogits, like, values.call.x.device)
    lazy._contents = values
    values.readers.tensors.append(weakref.ref(lazy))
    return lazy


def _is_unread(value: object) -> TypeGuard[LazyLogits]:
    return isinstance(value, LazyLogits) and value._contents.computed is None


def _is_inside_autograd_function(lazy: Tensor) -> bool:
    return lazy.requires_grad and not torch.is_grad_enabled()


def _read_all(*arguments: Any) -> list[LazyLogits]:
    """Give every lazy tensor among the `arguments` its memory, and return those tensors."""
    found = [leaf for leaf in leaves(arguments) if isinstance(leaf, LazyLogits)]
    for lazy in found:
        if not lazy._has_memory:
            give_memory(lazy, lazy._contents.read())
            lazy._has_memory = True
    return found


def _defer(operator: Any, lazy: LazyLogits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyLogits | None:
    """Return the lazy result of an `operator`, or None if it has to be computed now."""
    values, like = lazy._contents, torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")
    if operator in _VIEW_OPERATORS:
        return _new_lazy(values, operator(like, *args))
    takes_constants = all(isinstance(arg, int | float) for arg in args)
    if operator not in _ELEMENTWISE_OPERATORS or not takes_constants or kwargs.get("device") not in (None, lazy.device):
        return None
    dtype = kwargs.get("dtype") or lazy.dtype
    step = Step(Tensor.to, (dtype,)) if kwargs else Step(operator, args)
    return _new_lazy(replace(values, steps=(*values.steps, step)), like.to(dtype))


class _LazyLinear(torch.autograd.Function):
    """A linear map whose result is lazy. Its backward pass runs only for uses other than the chunked loss."""

    @staticmethod
    def forward(ctx: Any, values: _Values, x: Tensor, weight: Tensor, _bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return _new_lazy(values, torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta"))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        (x, weight), (_, x_trains, weight_trains, bias_trains) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            None,
            gradient @ weight if x_trains else None,
            rows.T @ x.reshape(len(rows), -1) if weight_trains else None,
            rows.sum(0) if bias_trains else None,
        )


def _can_take_chunks(
    logits: LazyLogits, target: Any, *, reduction: str, label_smoothing: float, **options: Any
) -> bool:
    """Return whether these arguments of `cross_entropy` ask for the plain loss over class indexes."""
    if reduction not in ("mean", "sum", "none") or label_smoothing:
        return False
    if any(options[name] is not None for name in ("weight", "size_average", "reduce")):
        return False
    if not isinstance(target, Tensor) or (target.dtype, target.device) != (torch.int64, logits.device):
        return False
    if logits.shape != (*target.shape, len(logits._contents.call.weight)) or target.ndim != 1 or not len(target):
        return False
    return logits._has_plain_graph or not (logits.requires_grad and torch.is_grad_enabled())


def _cross_entropy(logits: LazyLogits, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    values, is_labelled, classes = logits._contents, target != ignore_index, logits.shape[1]
    facts = is_labelled.sum(), *(target * is_labelled).aminmax(), values.weight_has_changed()
    order = is_labelled.argsort(descending=True, stable=True)
    # This is the one place in a pass where the host waits for the device.
    labelled, lowest, highest, weight_has_changed = torch.stack(facts).tolist()
    if weight_has_changed:
        raise RuntimeError(_CHANGED_WEIGHT)
    if lowest < 0 or highest >= classes:  # The kernel relies on this check. The words are torch's.
        raise IndexError(f"Target {lowest if lowest < 0 else highest} is out of bounds.")
    labels = Labels(target, ignore_index, labelled, order)
    with torch.set_grad_enabled(logits.requires_grad and torch.is_grad_enabled()):
        loss = chunked_loss.cross_entropy(values.call, values.steps, labels, reduction)
    if not loss.requires_grad:
        return loss
    plain_loss = partial(functional.cross_entropy, target=target, ignore_index=ignore_index, reduction=reduction)
    return _ChooseGradientPath.apply(loss, logits, plain_loss, *values.call.operands)


class _ChooseGradientPath(torch.autograd.Function):
    """Passes a chunked loss on. Its gradient goes through the logits only if someone is waiting for it there.

    That is known only in the backward pass: a hook is put on `output.logits` after the model has taken its loss.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: LazyLogits, plain_loss: Callable, *operands: Tensor | None) -> Tensor:
        ctx.plain_loss, ctx.steps, ctx.readers = plain_loss, logits._contents.steps, logits._contents.readers
        ctx.save_for_backward(*operands)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        others = (None,) * (len(ctx.needs_input_grad) - 2)
        if not ctx.readers.exist():
            return gradient, None, *others
        needs_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = chunked_loss.all_logits(ctx.steps, *ctx.saved_tensors).flatten(0, -2).requires_grad_()
            loss = ctx.plain_loss(logits.to(gradient.dtype))  # autocast may have widened them
        return None, *torch.autograd.grad(loss, logits, gradient, create_graph=needs_graph), *others
