"""`generate` on a cache at fixed addresses, with a CUDA graph for the step of one token."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import Cache, GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from hf_moe.compat.decoding import PREFILL, has_virtual_tokens, own_tensors, takes_adapters_by_row
from hf_moe.compat.models import PREPARE_CACHE, USES_COMPILED_CALL
from hf_moe.nn.projections import owner_of
from hf_moe.prepare.compiling.decoding_attention import without_cudnn_attention
from hf_moe.prepare.compiling.decoding_cache import can_replace
from hf_moe.prepare.compiling.decoding_prompts import prefill_distinct
from hf_moe.prepare.compiling.decoding_steps import Steps
from hf_moe.prepare.replay.follower import follower_of
from hf_moe.prepare.unpadding.pictures import has_media

SERVED_DEVICES = ("cuda",)
"""Elsewhere there are no CUDA graphs, and Transformers' own cache is the quicker."""
_STEPS = "_decoding_steps"
"""The attribute of the backbone, which every training pass calls, that holds the `Steps`."""
_SHARDED = (FSDPModule, FullyShardedDataParallel)
_SETTINGS = (bool, int, float, str)


def use_decoding_graphs(model: PreTrainedModel, wanted: bool) -> None:
    """Have `model.generate` launch a CUDA graph for each token wherever it can, or undo that."""
    decoder = _Decoder(model)
    methods = {
        PREPARE_CACHE: decoder.prepare_cache,
        PREFILL: decoder.prefill,
        USES_COMPILED_CALL: decoder.uses_compiled_call,
        "get_compiled_call": decoder.compiled_call,
    }
    for name, method in methods.items():
        if wanted:
            vars(model)[name] = method
        else:
            del vars(model)[name]
    backbone = model.base_model
    if _STEPS not in vars(backbone):
        backbone.register_forward_pre_hook(_before_backbone, prepend=True)
    vars(backbone)[_STEPS] = None


def _before_backbone(backbone: nn.Module, _: tuple) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and (steps := vars(backbone)[_STEPS]):
        steps.make_way_for_training()


class _Decoder:
    """Stands in for four methods of a model. It keeps the cache and the graphs as long as they fit the next call."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)  # A weak reference lets `del model` free its memory at once.
        self._fixed_facts: object = None
        self._serves_this_call = False

    @property
    def steps(self) -> Steps | None:
        model: Any = self._model()
        return vars(model.base_model)[_STEPS]

    @steps.setter
    def steps(self, steps: Steps | None) -> None:
        model: Any = self._model()
        vars(model.base_model)[_STEPS] = steps

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_Decoder(state["model"])))

    def prepare_cache(
        self, config: GenerationConfig, inputs: dict[str, Any], mode: GenerationMode, batch: int, most_tokens: int
    ) -> Any:
        model: Any = self._model()
        is_ours_to_choose = _cache_key(inputs) is None and config.compile_config is None
        result = getattr(type(model), PREPARE_CACHE)(model, config, inputs, mode, batch, most_tokens)
        cache: Any = inputs.get(key := _cache_key(inputs) or "")
        # On a cache like ours, Transformers 5.17 makes the prompt's mask without Gemma's bidirectional pictures.
        has_own_mask = hasattr(model, "create_masks_for_generate") and has_media(model.base_model, inputs)
        is_suitable = not has_own_mask and _suits(model, config, mode) and can_replace(cache)
        self._serves_this_call = is_ours_to_choose and is_suitable
        if self._serves_this_call:
            facts = batch * config.num_return_sequences, _fingerprint(model)
            if self.steps is None or facts != self._fixed_facts:
                self.steps = None  # This frees the old cache before the new one is made.
                self._fixed_facts, self.steps = facts, Steps(model)
            inputs[key] = self.steps.start(cache, _prompt_length(config, inputs, most_tokens), most_tokens + 1)
        return result

    def prefill(self, ids: Tensor, config: GenerationConfig, inputs: dict[str, Any], **options: Any) -> Any:
        model: Any = self._model()

        def stock(ids: Tensor, inputs: dict[str, Any]) -> Any:
            return getattr(type(model), PREFILL)(model, ids, config, inputs, **options)

        if not self._serves_this_call or self.steps is None:
            return stock(ids, inputs)
        with without_cudnn_attention():
            if self.steps.has_plain_attention:
                return prefill_distinct(stock, ids, inputs, follower_of(model))
            return stock(ids, inputs)

    def uses_compiled_call(self, *args: Any) -> bool:
        model: Any = self._model()
        return self._serves_this_call or getattr(type(model), USES_COMPILED_CALL)(model, *args)

    def compiled_call(self, compile_config: Any) -> Callable[..., Any]:
        model: Any = self._model()
        if not self._serves_this_call or (steps := self.steps) is None:
            return type(model).get_compiled_call(model, compile_config)
        return lambda **inputs: steps.take(model, inputs)


def _cache_key(inputs: dict[str, Any]) -> str | None:
    """Return the name of the cache among the inputs, which differs between releases of Transformers."""
    return next((key for key, value in inputs.items() if isinstance(value, Cache)), None)


def _prompt_length(config: GenerationConfig, inputs: dict[str, Any], most_tokens: int) -> int:
    """Return the prompt's length, or a bound on it. `most_tokens` counts all tokens but the last that may be made."""
    if (mask := inputs.get("attention_mask")) is not None:
        return mask.shape[-1]
    return most_tokens + 1 - (config.max_new_tokens or 1)


def _suits(model: PreTrainedModel, config: GenerationConfig, mode: GenerationMode) -> bool:
    """Return whether this call of `generate` can run on our cache and its CUDA graphs."""
    # A cache that is returned must be the caller's own, and the other modes reorder or crop theirs.
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) or config.return_dict_in_generate:
        return False
    # `disable_compile`, which TRL always sets, is about torch.compile. The steps here are not compiled.
    if config.cache_implementation or config.is_assistant or config.prefill_chunk_size:
        return False
    sites, modules = model.base_model.moe_observer.sites, list(model.modules())
    if any(site.block.training and getattr(site.block, "gradient_checkpointing", False) for site in sites):
        return False  # Such a block drops its cache.
    if (follower := follower_of(model)) is not None and follower.routes is not None:
        return False  # The host looks up the routing that each step replays.
    if any(site.exchange is not None for site in sites) or any(isinstance(part, _SHARDED) for part in modules):
        return False  # Sharded weights move from call to call, and an exchange of tokens waits for the host.
    if has_virtual_tokens(model) or any(map(takes_adapters_by_row, modules)):
        return False
    # A graph's kernels read offloaded experts where they are.
    tensors = (tensor for module in modules if owner_of(module) is None for tensor in own_tensors(module))
    devices = {tensor.device for tensor in tensors if isinstance(tensor, nn.Parameter)}
    return len(devices) == 1 and devices.pop().type in SERVED_DEVICES


def _fingerprint(model: nn.Module) -> list[Any]:
    """Return what a graph of the model fixes: its tensors' addresses and its modules' settings, as an adapter's."""
    device = next(model.parameters()).device.type
    facts: list[Any] = [torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)]
    facts.append(torch.is_inference_mode_enabled())
    for module in model.modules():
        facts.append(type(module))
        facts += [(t.data_ptr(), t.dtype) for t in own_tensors(module)]
        for value in vars(module).values():
            if isinstance(value, _SETTINGS):
                facts.append(value)
            elif isinstance(value, (dict, list)) and value:  # Most are a module's empty tables of hooks.
                members = value.values() if isinstance(value, dict) else value
                facts += [member for member in members if isinstance(member, _SETTINGS)]
    return facts
