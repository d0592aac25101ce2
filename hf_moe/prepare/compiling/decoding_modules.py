"""Stand-ins for the `forward` of those modules that would each launch many small kernels in a decoding step.

A norm or a rotary embedding is known by what it computes: it is tried on random numbers, and replaced only if a fused
operation gives the same. Whatever is not recognised runs as it is.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hf_moe.compat.decoding import has_hooks
from hf_moe.kernels import decoding
from hf_moe.kernels.backend import FLOATS
from hf_moe.kernels.decoding import NormForm

MOST_RANK, MOST_TOKENS_TIMES_RANK = 32, 2048
"""The fused adapter reads its factors once for each token. Beyond these, matrix products are quicker."""
_NORM_FORMS = (NormForm(0.0, rounds_first=True), NormForm(0.0, rounds_first=False), NormForm(1.0, rounds_first=False))
_ROTARY_FUNCTION = "apply_rotary_pos_emb"

Forward = Callable[..., Any]


def fused_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """Return a quicker `forward` for each module of `model` that has one."""
    found: dict[nn.Module, Forward] = {}
    forms: dict[str, NormForm | None] = {}
    for module in model.modules():
        if "forward" in vars(module):  # accelerate's hooks and the Hub's kernels have put their own there.
            continue
        if forward := _fused_norm(module, forms) or _fused_adapter(module) or _with_fused_rotation(module):
            found[module] = forward
    return found


def _fused_norm(module: Any, forms: dict[str, NormForm | None]) -> Forward | None:
    """Return a stand-in if `module` is an RMS norm. `forms` keeps what is known of the norms that are like it."""
    if not type(module).__name__.endswith("RMSNorm") or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or module.weight.ndim != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    if (kind := repr((type(module), len(module.weight), settings))) not in forms:
        forms[kind] = _form_of(module, eps)
    form = forms[kind]
    return None if form is None else partial(_normalise, module, eps, form)


def _form_of(norm: nn.Module, eps: float) -> NormForm | None:
    weight, *rows = _random(17, len(norm.weight))  # type: ignore[arg-type]
    x = torch.stack(rows)
    x[::2] *= eps**0.5  # These rows show where the norm adds its epsilon.
    stand_in = copy.copy(norm)
    vars(stand_in)["weight"] = weight
    expected = stand_in.forward(x)
    return next((form for form in _NORM_FORMS if _agree(decoding.rms_norm(x, weight, eps, form), expected)), None)


def _normalise(norm: Any, eps: float, form: NormForm, x: Tensor) -> Tensor:
    if x.dtype == norm.weight.dtype in FLOATS and x.shape[-1] == len(norm.weight):
        return decoding.rms_norm(x, norm.weight, eps, form)
    return type(norm).forward(norm, x)


def _fused_adapter(module: Any) -> Forward | None:
    """Return a stand-in if `module` is PEFT's linear layer, with one plain LoRA adapter at work."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(active) != 1 or active[0] in module.lora_variant:
        return None
    factors = a, _ = module.lora_A[active[0]], module.lora_B[active[0]]
    if not all(type(f) is nn.Linear and f.bias is None and f.weight.dtype in FLOATS for f in factors):
        return None
    return (
        partial(_adapt, module, active[0]) if a.out_features <= MOST_RANK and not any(map(has_hooks, factors)) else None
    )


def _adapt(layer: Any, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    a, b, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
    # Latent attention projects its whole cache in every step, so the tokens may be far more than the rows.
    if args or kwargs or x.shape[:-1].numel() * len(a) > MOST_TOKENS_TIMES_RANK:
        return type(layer).forward(layer, x, *args, **kwargs)
    y, drops = layer.base_layer(x), dropout.training and not isinstance(dropout, nn.Identity)
    return decoding.add_low_rank(y, dropout(x.to(a.dtype)) if drops else x, a, b, layer.scaling[name])


def _with_fused_rotation(module: nn.Module) -> Forward | None:
    """Return a copy of an attention's `forward` in which the name of its rotary function stands for `_rotate`."""
    forward = type(module).forward
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType) or _ROTARY_FUNCTION not in inner.__code__.co_names:
        return None
    stock = inner.__globals__.get(_ROTARY_FUNCTION)  # The package `kernels` makes it a module, for a Hub kernel.
    if stock is None or (isinstance(stock, nn.Module) and has_hooks(stock)):
        return None
    return MethodType(_with_global(forward, _ROTARY_FUNCTION, partial(_rotate, stock)), module)


def _with_global(function: Any, name: str, value: Any) -> FunctionType:
    """Return a copy of `function`, and of any that it decorates, that sees this `value` under a global `name`."""
    names, cells = function.__globals__ | {name: value}, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        changed = CellType(_with_global(inner, name, value))
        cells = tuple(changed if cell == CellType(inner) else cell for cell in cells or ())
    copied = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _rotate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not kwargs and [getattr(arg, "ndim", None) for arg in args] == [4, 4, 3, 3]:
        query, key, cos, sin = args
        is_one_token = query.shape[2] == key.shape[2] == cos.shape[1] == 1 and query.shape[3] == key.shape[3]
        has_one_dtype = len({arg.dtype for arg in args}) == 1
        if is_one_token and has_one_dtype and _rotates_halves(stock, query.shape[3], cos.shape[2]):
            return decoding.rotate(query, cos, sin), decoding.rotate(key, cos, sin)
    return stock(*args, **kwargs)


@cache
def _rotates_halves(stock: Callable[..., Any], width: int, turned: int) -> bool:
    """Return whether `stock` computes what `decoding.rotate` does, on heads of this `width`."""
    if turned % 2 or turned > width:
        return False
    pair, (cos, sin) = _random(2, 3, 5, 1, width), _random(2, 3, 1, turned)
    with torch.autocast("cpu", enabled=False):
        expected = stock(*pair, cos, sin)
    return all(_agree(decoding.rotate(x, cos, sin), wanted) for x, wanted in zip(pair, expected, strict=True))


def _random(*shape: int) -> Tensor:
    """Return bfloat16 on the host, which shows where a function rounds. The user's random state stays as it is."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.bfloat16)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether the two are equal, but for the few values that another order of operations rounds otherwise."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    return torch.allclose(ours, theirs, rtol=2**-6, atol=0) and bool((ours == theirs).float().mean() > 0.99)
