"""The weights of a base model with a PEFT adapter merged in, computed one at a time from the files of both."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_moe.kernels.formats import dequantize, quantize
from hf_moe.prepare.lora.base_record import changes_its_base
from hf_moe.storage.adapters import apply_adapter, has_present_factors, read_adapter_config
from hf_moe.storage.bases import Base
from hf_moe.storage.loading import find_file, stored_format
from hf_moe.storage.rewriting.checkpoint import Checkpoint
from hf_moe.storage.rewriting.rewrite import Change
from hf_moe.storage.rewriting.stored_model import StoredModel
from hf_moe.storage.rewriting.streamed import StreamedModel, placeholder, placeholder_model, weights_of

ADAPTER = "default"  # PEFT's name for the one adapter that is loaded
_STACKED_FACTOR = re.compile(r"\.experts(\.base_layer)*\.lora_[AB]\.weight$")
_WRAPPERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


class Factors(NamedTuple):
    """LoRA on a stack of experts, which adds `scale * b[e] @ a[e]` to the matrix (out, in) of expert e."""

    a: Tensor
    """(E, rank, in)."""
    b: Tensor
    """(E, out, rank)."""
    scale: float


class _ExpertLora(NamedTuple):
    """LoRA on a stack of experts, as PEFT has it."""

    read: Callable[[], Iterable[Tensor]]
    """Returns A and B, from the adapter's file or from memory."""
    num_experts: int
    scale: float


class AdaptedModel:
    """An adapter on its base, neither of which is in memory.

    PEFT loads the adapter onto a model of placeholders, so that every kind of adapter means what it means to PEFT. It
    also merges each layer, on a copy. Only LoRA on the experts is merged here, since PEFT would hold a whole stack.
    """

    def __init__(self, name: str, revision: str | None, base: Base) -> None:
        self.base, self.config = base, read_adapter_config(name, revision)
        structure = placeholder_model(base.config, base.auto_class)
        self.stored = StoredModel.open(base.name_or_path, base.revision, structure)
        self._stored_formats = {stored_format(base.config), *map(self.stored.format_of, self.stored.stacks)}
        self.model = _tied_as_stored(placeholder_model(base.config, base.auto_class), self.stored)
        """The base with PEFT's layers in it."""
        self._streamed = StreamedModel(self.model, self.trained_on)
        self._base_weights = self.model.state_dict(keep_vars=True)
        self._expert_lora = self._load_adapter(name, revision)
        self.wrappers = dict(_outermost_wrappers(self.model.eval()))
        """PEFT's layers, by the names of the modules that they stand for. LoRA on the experts is not among them."""
        self._owners = {name: path for path in self.wrappers for name in self._names_under(path)}
        self.replaced = {name: tensor for name, tensor in self._unwrapped_weights() if self._is_replaced(name, tensor)}
        """The base's weights that the adapter's file holds anew, such as embeddings with added tokens."""
        self.factors = lru_cache(maxsize=2)(self._read_factors)
        self._merged = lru_cache(maxsize=1)(self._merge)

    @property
    def adapted_stacks(self) -> list[str]:
        """The stacks of experts that have LoRA."""
        return list(self._expert_lora)

    @property
    def changes_its_base(self) -> bool:
        """Whether loading the adapter takes a part out of the base's weights."""
        return changes_its_base(self.config)

    def new_values(self) -> list[str]:
        """Return the base's parameters that the adapter's file replaces by others, under LoRA or without it."""
        under_lora = {
            f"{path}.{name}": tensor
            for path, wrapper in self.wrappers.items()
            if isinstance(wrapper, BaseTunerLayer)
            for name, tensor in wrapper.get_base_layer().named_parameters()
        }
        held = {name: tensor for name, tensor in under_lora.items() if self._is_replaced(name, tensor)} | self.replaced
        return [name for name, tensor in held.items() if not torch.equal(tensor, self.trained_on(name))]

    def change(self) -> Change:
        """Return the difference between the base's files and the model that was trained."""
        names = {*self._owners, *self.replaced, *self._expert_lora}
        state = self.stored.model.state_dict()
        if missing := [name for name in state if name not in names and not self.stored.conversion_of(name)]:
            raise ValueError(f"{self.base.name_or_path} lacks {missing[0]}. Save or download it again.")
        return Change(names | set(filter(self.was_rounded, state)), self.merged, self._before)

    def probe(self) -> Tensor:
        """Return the output of the base with its adapter, unmerged, on the check's tokens."""

        def low_rank_term(name: str, expert: int, rows: Tensor) -> Tensor | float:
            if name not in self._expert_lora:
                return 0.0
            a, b, scale = self.factors(name)
            return scale * (rows @ a[expert].T) @ b[expert].T

        return self._streamed.probe(low_rank_term)

    def was_rounded(self, name: str) -> bool:
        """Return whether training quantized the parameter `name` to another format than it is stored in."""
        if name in self.stored.stacks:
            is_left_out = any(f".{name}".endswith(f".{end}") for end in self.base.unquantized)
            return not is_left_out and self.base.expert_format not in (None, *self._stored_formats)
        path, _, kind = name.rpartition(".")
        return kind == "weight" and self.base.load_in_4bit is not None and self.base.load_in_4bit.covers(path)

    def trained_on(self, name: str, expert: int | None = None) -> Tensor:
        """Return a parameter of the base with the values that it had in training."""
        if not self.stored.conversion_of(name):  # A new head, which the adapter brings along.
            return placeholder(self._base_weights[name].shape, torch.float32)
        if not self.was_rounded(name):
            return self.stored.read(name, expert)
        # A quantized weight passes through bfloat16 on its way to another format.
        dtype = torch.bfloat16 if self.stored.format_of(name) and name in self.stored.stacks else self.base.dtype
        weight = self.stored.read(name, expert).to(dtype or self.stored.dtype)
        if self.base.load_in_4bit and name not in self.stored.stacks:
            return self.base.load_in_4bit.rounded(weight).float()
        if self.stored.stacks[name].is_transposed:
            return _through_format(weight.mT, str(self.base.expert_format)).mT
        return _through_format(weight, str(self.base.expert_format))

    def merged(self, name: str, expert: int | None = None) -> Tensor:
        """Return a parameter with the adapter merged in."""
        if name in self._owners or name in self.replaced:
            weight = self._merged(self._owners[name])[name] if name in self._owners else self.replaced[name].detach()
            return weight if expert is None else weight[expert]
        weight = self.trained_on(name, expert)
        if name not in self._expert_lora:
            return weight
        a, b, scale = self.factors(name)
        product = b @ a if expert is None else b[expert] @ a[expert]
        return weight.add(product.mT if self.stored.stacks[name].is_transposed else product, alpha=scale)

    def _before(self, name: str, expert: int | None) -> Tensor | None:
        """Return the values from which the adapter moved a parameter, or None if the parameter is new."""
        if not self.stored.conversion_of(name):
            return None
        before = self.trained_on(name, expert)
        if name in self.stored.stacks or (after := self.merged(name)).shape == before.shape:
            return before
        return torch.cat([before[: len(after)], after[len(before) :]])  # The rows of added tokens count as unmoved.

    def _load_adapter(self, name: str, revision: str | None) -> dict[str, _ExpertLora]:
        """Have PEFT put the adapter on `self.model`. Return its LoRA on the experts, which is then taken off again."""
        path = find_file(name, SAFETENSORS_WEIGHTS_NAME, revision) or find_file(name, WEIGHTS_NAME, revision)
        if path is None:
            raise FileNotFoundError(
                f"The adapter in {name} is damaged: it has no {SAFETENSORS_WEIGHTS_NAME}. Save it again."
            )
        file = Checkpoint([Path(path)])
        # The stacks' factors are most of an adapter. PEFT gets placeholders for them, unless it must rearrange them.
        on_disk = (
            {key for key in file.specs if _STACKED_FACTOR.search(key)} if has_present_factors(name, revision) else set()
        )
        weights = {
            key: placeholder(spec.shape, torch.float32) if key in on_disk else file.read(key)
            for key, spec in file.specs.items()
        }
        self._load_what_peft_reads(list(weights))
        options: dict[str, Any] = {"vocab_size": self.base.vocab_size, "low_cpu_mem_usage": not self.changes_its_base}
        apply_adapter(self.model, self.base.name_or_path, name, revision, weights=weights, **options)
        expert_lora = dict(self._unwrap_experts(file, on_disk))
        self.model.float()
        return expert_lora

    def _load_what_peft_reads(self, keys: list[str]) -> None:
        """Give real values to the weights that PEFT will look at, or change, while it loads an adapter with `keys`."""
        if self.config.peft_type != "LORA" or self.changes_its_base:
            self._streamed.keep(weights_of(self.model))
        elif self.base.vocab_size or not all(".lora_" in key for key in keys):
            for module in filter(None, [self.model.get_input_embeddings(), self.model.get_output_embeddings()]):
                self._streamed.keep(weights_of(module))

    def _unwrap_experts(self, file: Checkpoint, on_disk: set[str]) -> Iterator[tuple[str, _ExpertLora]]:
        """Take the wrappers of the stacks out of the model. PEFT nests one for each parameter that it adapts."""
        for path in {name.rpartition(".")[0] for name in self.stored.stacks}:
            parent_path, _, attribute = path.rpartition(".")
            parent, prefix = self.model.get_submodule(parent_path), f"base_model.model.{path}"
            while isinstance(wrapper := getattr(parent, attribute, None), ParamWrapper):
                keys = [f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight"]
                factors = [wrapper.lora_A[ADAPTER].weight, wrapper.lora_B[ADAPTER].weight]
                if (name := f"{path}.{wrapper.parameter_name}") in self.stored.stacks:
                    setattr(parent, attribute, wrapper.base_layer)
                    read = partial(map, file.read, keys) if on_disk.issuperset(keys) else partial(iter, factors)
                    yield name, _ExpertLora(read, wrapper.num_experts, wrapper.scaling[ADAPTER])
                else:  # LoRA on the experts' biases stays with PEFT, which then needs its real factors.
                    for factor, key in zip(factors, keys, strict=True):
                        factor.data = file.read(key) if key in on_disk else factor.data
                    parent, attribute = wrapper, "base_layer"
                prefix += ".base_layer"

    def _read_factors(self, name: str) -> Factors:
        """Return the factors on a stack. PEFT's A is (E * rank, in), expert by expert, and its B (out, rank * E)."""
        read, num_experts, scale = self._expert_lora[name]
        a, b = (factor.detach().float() for factor in read())
        b = b.unflatten(1, (-1, num_experts)).permute(2, 0, 1).contiguous()
        return Factors(a.unflatten(0, (num_experts, -1)), b, scale)

    def _names_under(self, path: str) -> list[str]:
        """Return the parameters that the PEFT layer at `path` may change."""
        names = [name for name in self._base_weights if name.startswith(f"{path}.")]
        is_copy = isinstance(self.wrappers[path], AuxiliaryTrainingWrapper)
        return [name for name in names if is_copy or name not in self.stored.stacks]

    def _unwrapped_weights(self) -> Iterator[tuple[str, Tensor]]:
        inside = tuple(f"{path}." for path in self.wrappers)
        yield from (item for item in self.model.state_dict(keep_vars=True).items() if not item[0].startswith(inside))

    def _is_replaced(self, name: str, tensor: Tensor) -> bool:
        if self.changes_its_base and name not in self.stored.stacks:  # PEFT has then loaded in place.
            return not torch.equal(tensor, self.trained_on(name))
        return tensor is not self._base_weights[name] or tensor.shape != self.stored.shapes[name]

    @torch.no_grad()
    def _merge(self, path: str) -> dict[str, Tensor]:
        """Merge a copy of the PEFT layer at `path`. Merging in place would also change a weight that is tied to it."""
        with self._streamed.loaded(weights_of(self.wrappers[path])):
            return merged_module(copy.deepcopy(self.wrappers[path])).state_dict(prefix=f"{path}.")


def merged_module(module: Any) -> nn.Module:
    """Merge every PEFT layer in `module` in place, as `merge_and_unload` would, and return the plain module."""
    while isinstance(module, _WRAPPERS):
        if hasattr(module, "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            module.merge()
            module = module.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, merged_module(child))
    return module


def _through_format(weight: Tensor, format: str) -> Tensor:
    """Return the float32 values that a matrix (out, in), or a stack of them, has once it is quantized."""
    stack = weight.reshape(-1, *weight.shape[-2:])
    return dequantize(quantize(stack, format), torch.float32).view(weight.shape)


def _outermost_wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(child, _WRAPPERS):
            yield prefix + name, child
        else:
            yield from _outermost_wrappers(child, f"{prefix}{name}.")


def _tied_as_stored(model: PreTrainedModel, stored: StoredModel) -> PreTrainedModel:
    """Tie the weights that `from_pretrained` would: all that the config ties, unless both are stored and differ."""
    for target, source in model.all_tied_weights_keys.items():
        is_stored_twice = stored.stores(target) and stored.stores(source)
        if not is_stored_twice or torch.equal(stored.read(target), stored.read(source)):
            path, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(path), attribute, model.get_parameter_or_buffer(source))
    return model
