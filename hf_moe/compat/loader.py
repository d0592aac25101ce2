"""The private names through which `from_pretrained` is made to read a checkpoint in parts of our choosing.

They hold in Transformers 5.17 to 5.27.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    dot_natural_key,
    rename_source_key,
)
from transformers.integrations.accelerate import check_and_set_device_map
from transformers.modeling_utils import load_state_dict
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from hf_moe.compat.subclassing import lookalike


class Source(NamedTuple):
    """Tensors of a checkpoint that play one part in a parameter, such as the gate projections of a layer's experts."""

    keys: list[str]
    """Their keys, in the order in which the loader joins them."""
    is_list: bool
    """Whether the loader stacks them along a new first axis."""
    is_shared: bool
    """Whether they go into other parameters too."""


class Loader:
    """One call of `from_pretrained`, at the point where its model is still empty and the weights are to be read.

    Every read maps the files anew. So the pages that it has touched leave the process along with its tensors, where
    Transformers would keep them all resident until the last weight has been read.

    Attributes:
        model: The model, on the meta device.
        quantizer: Its quantizer, which has already changed the model's parameters, or None.
        shapes: The shape of each tensor in the checkpoint.
    """

    def __init__(self, model: PreTrainedModel, state: dict[str, Tensor] | None, files: list[str], config: Any) -> None:
        self.model, self.quantizer, self._config = model, config.hf_quantizer, config
        self._in_memory = dict(state or {})
        self._files: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in files if state is None else ():
            if path.endswith(".safetensors"):
                file = self._open(path)
                self.shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
                self._files |= dict.fromkeys(file.offset_keys(), path)
            else:
                self._in_memory |= load_state_dict(path, disable_mmap=config.disable_mmap)
        self.shapes |= {key: tuple(tensor.shape) for key, tensor in self._in_memory.items()}

    def sources(self) -> dict[str, list[Source]]:
        """Return, by the model's key, the sources of each tensor that the checkpoint supplies. This reads none."""
        conversions, state = copy.deepcopy(self._config.weight_mapping or []), self.model.state_dict()
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        for key in sorted(self.shapes, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, self.model.base_model_prefix, state)
            groups[(key, None) if target not in state and key in state else (target, pattern)].append(key)

        sources = defaultdict(list)
        for (target, pattern), keys in groups.items():
            converter = by_pattern.get(pattern)
            is_list = converter is not None and any(isinstance(step, MergeModulelist) for step in converter.operations)
            sources[target].append(Source(keys, is_list, converter is not None and len(converter.target_patterns) > 1))
        return dict(sources)

    def load(self, keys: Iterable[str], left_out: Collection[str]) -> Any:
        """Load the tensors with these `keys` as `from_pretrained` would, and return its report.

        The model's keys that are `left_out` do not count as missing.
        """
        report = self._convert(self._unread(keys), self._config)
        report.missing_keys.difference_update(left_out)
        return report

    def load_rows(self, rows: Mapping[str, slice | None], device: torch.device) -> None:
        """Load these `rows` of each tensor, or all of it for None, into the model's parameters on `device`."""
        unread = self._unread(rows)
        tensors = {key: tensor if rows[key] is None else tensor[rows[key]] for key, tensor in unread.items()}
        with _without_progress_bars():
            self._convert(tensors, replace(self._config, device_map={"": device}))

    def _convert(self, tensors: dict[str, Any], config: Any) -> Any:
        """Run Transformers' loader, and raise the first error in a conversion. It keeps only the text of those."""
        report, _ = convert_and_load_state_dict_in_model(self.model, tensors, config)
        for key, text in report.conversion_errors.items():
            *_, reason, _step = text.splitlines()
            if "OutOfMemoryError" in text:
                raise torch.OutOfMemoryError(f"The GPU has no room to load {key}. {reason}")
            raise ValueError(f"The checkpoint's tensors do not make {key} ({reason}). Save or download it again.")
        return report

    def _unread(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return for each of the `keys` an object that reads its tensor when it is indexed."""
        keys = list(keys)
        files = {path: self._open(path) for path in {self._files[key] for key in keys if key in self._files}}
        return {
            key: files[self._files[key]].get_slice(key) if key in self._files else self._in_memory[key] for key in keys
        }

    def _open(self, path: str) -> Any:
        return safe_open(path, "pt", backend="pread" if self._config.disable_mmap else "mmap")


def loading_by(read: Callable[[Loader], Any], cls: Any) -> Any:
    """Return a class whose `from_pretrained` is that of `cls`, but leaves the reading of the weights to `read`.

    Args:
        read: Fills the loader's model, and returns the report from `Loader.load`.
        cls: A model's class or an Auto class. The model that comes out is of the class that this would give.
    """
    if not issubclass(cls, PreTrainedModel):
        return lookalike(cls, (cls,), _model_mapping=_ClassesLoadingBy(read, cls._model_mapping))

    def load_weights(model: PreTrainedModel, state: Any, files: list[str], config: Any) -> tuple[Any, None]:
        model.__class__ = cls
        return read(Loader(model, state, files, config)), None

    return lookalike(cls, (cls,), _load_pretrained_model=staticmethod(load_weights))


class _ClassesLoadingBy(Mapping[type, Any]):
    """An Auto class's table from config classes to model classes, with `loading_by` applied to each."""

    def __init__(self, read: Callable[[Loader], Any], classes: Any) -> None:
        self.read, self.classes = read, classes

    def __getitem__(self, config_class: type) -> Any:
        return loading_by(self.read, self.classes[config_class])

    def __iter__(self) -> Iterator[type]:
        return iter(self.classes)

    def __len__(self) -> int:
        return len(self.classes)


def sole_device(device_map: Any) -> torch.device | None:
    """Return the device on which a `device_map` of `from_pretrained` puts a whole model, or None if it names none."""
    places = check_and_set_device_map(device_map)
    return torch.device(places[""]) if isinstance(places, dict) and list(places) == [""] else None


def pass_on_plain_shape(codes: Tensor, successor: Tensor, num_experts: int) -> None:
    """Have PEFT take `successor` for the weight that `codes` stand for, if they are codes, with so many experts."""
    if plain_shape := getattr(codes, "ds_shape", None):
        vars(successor)["ds_shape"] = torch.Size((num_experts, *plain_shape[1:]))


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    previous = set_tqdm_hook(lambda _, args, kwargs: EmptyTqdm(*args, **kwargs))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
