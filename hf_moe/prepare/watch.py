"""Noticing what PEFT, the Trainer and TRL do to a model after hf_moe has taken over its experts.

None of them tells the model. But each lists the model's modules as it works, and so reaches the `ModelWatch`.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hf_moe.compat.callers import config_with_all_linear, trl_is_syncing_weights
from hf_moe.compat.resuming import load_any_layout, wrap_checkpoint_loading
from hf_moe.compat.trainer import FindsTrainer
from hf_moe.nn.projections import owner_of
from hf_moe.prepare.lora.fusion import fuse_adapters
from hf_moe.prepare.lora.targets import check_adapter, check_all_linear, check_expanded_all_linear
from hf_moe.prepare.provenance import track_provenance, track_trainer
from hf_moe.prepare.rollouts import join_if_it_pays
from hf_moe.prepare.sites import Site, base_model_of, find_moe
from hf_moe.prepare.unpadding import watch_trainer

_ATTRIBUTE = "moe_watch"


def watch_model(model: nn.Module) -> None:
    """Fuse and check the adapters that `model` has, and those that it gets later. Calling this again is harmless."""
    if not (sites := find_moe(model)):
        return
    inner = base_model_of(model)
    # Any other model may be a container, which would call a new child.
    holder: Any = sites[0].module if inner is None else inner.base_model
    if not hasattr(holder, _ATTRIBUTE):
        for adapter, config in _adapters_of(inner).items():
            check_expanded_all_linear(inner or model, sites, adapter, config)
        holder.add_module(_ATTRIBUTE, watch := ModelWatch(inner, sites).train(holder.training))
        if inner is not None:  # PEFT calls the model's `forward` directly, and so passes over the model's own hooks
            always_called = inner.get_input_embeddings() if holder is inner else holder
            always_called.register_forward_pre_hook(watch.check_targets)
    watch = getattr(holder, _ATTRIBUTE)
    watch.sites, watch._model = sites, _weak(inner)  # a prepared backbone may have been given a head since
    watch.fuse_adapters()
    watch.check_targets()
    track_provenance(model)


class ModelWatch(FindsTrainer):
    """A module without weights, inside a model whose experts hf_moe runs.

    Args:
        model: The Transformers model around it, if any. The reference is weak, so `del model` frees it at once.
        sites: The model's MoE layers.
    """

    def __init__(self, model: nn.Module | None, sites: list[Site]) -> None:
        super().__init__()
        self.sites = sites
        self._model = _weak(model)
        self._checked_adapters: set[str] = set()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling():
            self.fuse_adapters()  # the first forward pass would be too late to guard a merge
            if (config := config_with_all_linear()) is not None:
                check_all_linear(config, self.sites)
            if trl_is_syncing_weights():
                self._check_fit_for_vllm()
        return super().named_modules(*args, **kwargs)

    def meet(self, trainer: Any) -> None:
        wrap_checkpoint_loading(trainer, load_any_layout)
        track_trainer(trainer)
        # A half-built Trainer has no model yet, and a teacher or a reward model is not the one that it trains.
        if self._model() is not None and hasattr(trainer, "model") and base_model_of(trainer.model) is self._model():
            join_if_it_pays(trainer)
            watch_trainer(trainer)

    def fuse_adapters(self) -> None:
        for site in self.sites:
            fuse_adapters(site.module.experts)

    def check_targets(self, *_: object) -> None:
        """Check each adapter that has not passed yet. This runs before every forward pass."""
        if torch.compiler.is_compiling() or (model := self._model()) is None:
            return
        for adapter, config in _adapters_of(model).items():
            if adapter not in self._checked_adapters:
                check_adapter(model, self.sites, adapter, config)
                self._checked_adapters.add(adapter)
                self._gather_adapters()

    def _gather_adapters(self) -> None:
        """Move new adapters of offloaded experts to their router's device. PEFT has put them beside their weights."""
        for site in self.sites:
            if owner_of(site.experts) is not None:
                with torch.inference_mode(False):
                    site.module.experts.to(next(site.router.parameters()).device)

    def _check_fit_for_vllm(self) -> None:
        if any(not weight.is_floating_point() for site in self.sites for weight in site.experts.parameters()):
            raise ValueError(
                "TRL cannot send quantized experts to vLLM, which would read their codes as weights. Set "
                "use_vllm=False, or call hf_moe.dequantize_experts(model) first."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelWatch":
        # The model's copy is in `memo` only if the model is being copied too.
        memo[id(self)] = copied = ModelWatch(memo.get(id(self._model())), [])
        copied.sites = copy.deepcopy(self.sites, memo)
        return copied.train(self.training)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_model": _weak(state["_model"])})


def _adapters_of(model: nn.Module | None) -> dict[str, Any]:
    """Return the config of each PEFT adapter that a Transformers model has, by the adapter's name."""
    return {} if model is None else vars(model).get("peft_config", {})


def _weak(model: nn.Module | None) -> Callable[[], nn.Module | None]:
    return (lambda: None) if model is None else weakref.ref(model)
