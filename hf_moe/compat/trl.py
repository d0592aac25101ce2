"""Fitting TRL's trainers into a run, which has its own data, card and reference model.

The private names here hold in TRL 1.20 to 1.21.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version
from torch.utils.data import Sampler

from hf_moe.compat.reference_adapter import REFERENCE, fill_reference_adapter
from hf_moe.compat.reference_passes import ReferenceSwitches
from hf_moe.compat.trainer import replaced


class InRun:
    """A mixin, to go before one of TRL's trainers, for rows that are tokenized already.

    Args:
        model: The model to train.
        load_reference: Loads the reference of a model without an adapter.
        has_trained_adapter: Whether the adapter is part of the reference, which then is a frozen copy of it. Otherwise
            the reference is the model with its adapter switched off.
    """

    def __init__(
        self, *, model: Any, load_reference: Callable[[], Any], has_trained_adapter: bool, **options: Any
    ) -> None:
        with (
            # TRL would load the checkpoint that the config names, which for a fresh conversion is the dense model.
            replaced(self._module_in_trl(), "create_model_from_path", lambda *_, **__: load_reference()),
            # By this it would round the adapter to bfloat16, in which small updates are lost.
            replaced(model, "is_loaded_in_4bit", False),
        ):
            super().__init__(model=model, **options)  # type: ignore[call-arg]
        if REFERENCE in getattr(model, "peft_config", ()):
            if has_trained_adapter:
                fill_reference_adapter(model)
            else:
                model.delete_adapter(REFERENCE)
        self._switches = ReferenceSwitches(model)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        with self._quick_switches():
            return super().training_step(*arguments, **options)  # type: ignore[misc]

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        with self._quick_switches():
            return super().prediction_step(*arguments, **options)  # type: ignore[misc]

    @contextmanager
    def _quick_switches(self) -> Iterator[None]:
        module, switches = self._module_in_trl(), self._switches
        with (
            replaced(module, "use_adapter", switches.use_adapter),
            replaced(module, "disable_gradient_checkpointing", switches.disable_gradient_checkpointing),
        ):
            yield

    def _module_in_trl(self) -> ModuleType:
        """Return the module that defines TRL's trainer, in which that looks up the functions that it calls."""
        return next(sys.modules[cls.__module__] for cls in type(self).__mro__ if cls.__module__.startswith("trl."))

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _send_telemetry(self) -> None:
        """Tell nobody of the run. TRL would report the model's type and the hardware to the Hub."""

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Write no card. TRL would at each checkpoint, and that would keep the run's own card out."""


class RewardInRun(InRun):
    """`InRun` for TRL's RewardTrainer."""

    _metrics: dict[str, dict[str, list[float]]]

    def evaluate(self, *arguments: Any, **options: Any) -> dict[str, float]:
        """Evaluate, without the figures that the run's own checks on single rows have left."""
        self._metrics["eval"].clear()
        return super().evaluate(*arguments, **options)  # type: ignore[misc]


class KTOInRun(InRun):
    """`InRun` for TRL's KTOTrainer, which estimates its KL term on each prompt with a neighbour's completion."""

    calculate_KL: bool

    def _prepare_dataset(self, dataset: Any, _: Any, args: Any, name: str) -> Any:  # type: ignore[override]
        with args.main_process_first():  # the others then find its cache
            if name == "train":  # the trainer takes the rows in order
                dataset = dataset.shuffle(seed=args.seed, keep_in_memory=True)
            if not self.calculate_KL:
                return dataset
            return dataset.map(_with_neighbours, batched=True, batch_size=args.per_device_train_batch_size)


def _with_neighbours(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
    *others, last = rows["completion_ids"]
    return {"KL_completion_ids": [last, *others]}


class GRPOInRun(InRun):
    """`InRun` for TRL's GRPOTrainer. Each row has its `prompt_ids`, and a resumed run keeps its order of prompts."""

    state: Any
    _logs: dict[str, Any]
    _prompt_ids: list[list[int]]

    def latest_completion(self) -> str:
        """Return the text of the last completion that was scored."""
        completion = self._logs["completion"][-1]
        return completion if isinstance(completion, str) else completion[-1].get("content") or ""

    def _generate_and_score_completions(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        self._prompt_ids = [row["prompt_ids"] for row in rows]
        rows = [{name: value for name, value in row.items() if name != "prompt_ids"} for row in rows]
        return super()._generate_and_score_completions(rows)  # type: ignore[misc]

    def _tokenize_prompts(self, _: list[Any]) -> tuple[Any, ...]:
        """Return the rows' ids, and no images. TRL 1.20 also wants the images' inputs."""
        return (self._prompt_ids, None, {}) if _trl_release() < (1, 21) else (self._prompt_ids, None)

    def _get_train_sampler(self, dataset: Any = None) -> Sampler:
        sampler = super()._get_train_sampler(dataset)  # type: ignore[misc]
        return _ByEpoch(sampler, lambda: int(self.state.epoch or 0)) if sampler.shuffle else sampler


@cache
def _trl_release() -> tuple[int, ...]:
    return Version(metadata.version("trl")).release


class _ByEpoch(Sampler):
    """Gives TRL's RepeatSampler the order that it would have in this `epoch` of an unbroken run.

    It draws each epoch's order from a generator that no checkpoint holds, so it would resume with that of the first.
    """

    def __init__(self, sampler: Any, epoch: Callable[[], int]) -> None:
        self._sampler, self._epoch = sampler, epoch

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        generator = self._sampler.generator.manual_seed(self._sampler.seed)
        for _ in range(self._epoch()):
            torch.randperm(self._sampler.num_samples, generator=generator)
        return iter(self._sampler)
