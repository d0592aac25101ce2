"""`prepare_moe` readies a stock or converted mixture of experts for training."""

import warnings
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hf_moe.compat.models import switch_experts
from hf_moe.config import check_number
from hf_moe.prepare.block_list import use_block_lists
from hf_moe.prepare.compiling import is_compiled, set_compiled
from hf_moe.prepare.experts import trace_activation
from hf_moe.prepare.losses.head import use_lazy_logits
from hf_moe.prepare.losses.router_loss import set_router_losses
from hf_moe.prepare.mixers import use_fast_mixers
from hf_moe.prepare.quantization import guard_state_dicts, quantized_format
from hf_moe.prepare.sites import Site, StockSite, base_model_of, observe, require_moe
from hf_moe.prepare.unpadding import use_unpadding
from hf_moe.prepare.watch import watch_model

Model = TypeVar("Model", bound=nn.Module)


def prepare_moe(
    model: Model,
    load_balancing_coef: float | None = None,
    z_loss_coef: float | None = None,
    compile: bool | None = None,
    drop_padding: bool | None = None,
) -> Model:
    """Ready a mixture of experts for training, in place, and return it.

    This changes speed and memory, and never what is learned unless an argument asks. The experts, with any LoRA on
    them, run on hf_moe's kernels, and so do a hybrid's recurrent layers and short convolutions. A plain cross-entropy
    computes only the labelled positions' logits, a chunk at a time. A batch with labels runs without its padding, so
    its results at padded positions that predict no label are zero. Otherwise logits, losses, gradients, class and saved
    files stay as they were. Calling this again changes the settings, and adds nothing twice. A converted model is
    prepared from the start.

    Args:
        model: One of Transformers' MoE models or a converted one, bare or inside a `PeftModel`.
        load_balancing_coef: Weight of hf_moe's balance loss, which is taken for each layer and is 1 when the load is
            even. Any number, 0 too, also turns off the loss that Transformers or TRL would add with the config's
            `router_aux_loss_coef`. None keeps what the model has: that stock loss, or the `MoEConfig`'s weight.
        z_loss_coef: Weight of the z-loss, which keeps the routers' logits small. None keeps the present weight.
        compile: Train each decoder block under `torch.compile`, launch CUDA graphs where shapes repeat, and `generate`
            on a static cache. None keeps the present setting, at first off. It is not saved.
        drop_padding: Skip the padding of a batch whose labels ask for nothing there. False keeps it, for a loop whose
            own loss reads padded positions. None keeps the present setting, at first on.
    """
    sites = require_moe(model, "prepare_moe")
    coefficients = _checked(sites, load_balancing_coef=load_balancing_coef, z_loss_coef=z_loss_coef)
    for name, switch in {"compile": compile, "drop_padding": drop_padding}.items():
        if not isinstance(switch, bool | None):
            raise TypeError(f"{name}={switch!r} must be True, False or None.")
    watch_model(model)
    observer = observe(model, "prepare_moe")
    inner: Any = base_model_of(model)
    use_block_lists(inner)
    use_fast_mixers(inner)
    use_unpadding(model, drop_padding)

    if any(isinstance(site, StockSite) for site in sites):
        switch_experts(inner, "hf_moe")
    for site in sites:
        trace_activation(site.experts)
        guard_state_dicts(site.experts)
    _warn_of_bitsandbytes(inner)
    set_router_losses(inner, observer, coefficients)
    if compile is not None:
        set_compiled(inner, observer, compile)
    use_lazy_logits(inner.get_output_embeddings(), is_compiled(observer))
    return model


def _checked(sites: list[Site], **coefficients: float | None) -> dict[str, float]:
    """Return the coefficients that are not None, once they are known to be valid for these layers."""
    given = {name: value for name, value in coefficients.items() if value is not None}
    for name, value in given.items():
        check_number(name, value)
    for site in sites:
        if given.get("z_loss_coef") and isinstance(site, StockSite) and not site.has_logits:
            raise ValueError(
                f"z_loss_coef={given['z_loss_coef']} needs the router's logits, but {type(site.router).__name__} "
                "returns only probabilities. Leave it out."
            )
    return given


def _warn_of_bitsandbytes(model: PreTrainedModel) -> None:
    if getattr(model, "quantization_method", None) == "bitsandbytes" and quantized_format(model) is None:
        warnings.warn(
            "bitsandbytes quantizes only linear layers, so the experts, which are most of this model, stay in "
            f"{8 * model.dtype.itemsize} bits. Load it with quantization_config="
            'hf_moe.ExpertQuantizationConfig("nf4"), or call hf_moe.quantize_experts(model, "nf4") to quantize both.',
            stacklevel=3,
        )
