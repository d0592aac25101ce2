"""Distillation: match a teacher's predictions for the tokens of the data that SFT would learn."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, Trainer, TrainingArguments

from hf_moe.data.prepare import Data
from hf_moe.data.tokens import IGNORED
from hf_moe.prepare.model import prepare_moe
from hf_moe.prepare.quantization import ExpertQuantizationConfig
from hf_moe.prepare.sites import find_moe
from hf_moe.prepare.unpadding import unpadding_obstacle
from hf_moe.storage import loading
from hf_moe.storage.adapters import is_adapter
from hf_moe.storage.bases import find_base
from hf_moe.storage.opening import load_moe, load_result_tokenizer
from hf_moe.train.model.planning import ModelPlan
from hf_moe.train.passes import JoinedPasses
from hf_moe.train.recipes.settings import ExpertFormat
from hf_moe.train.tasks.divergence import Head, hidden_states, summed_divergence
from hf_moe.train.tasks.task import LOSS_COLUMNS, FrozenModel, Setup, Task


@dataclass
class DistillArguments(TrainingArguments):
    """The Trainer's config, with the teacher. The names that TRL's GKD has mean what they do there.

    Attributes:
        teacher_model_name_or_path: A dense model, an MoE or an adapter on one, with the student's vocabulary.
        teacher_model_revision: Its branch, tag or commit on the Hub.
        teacher_expert_quantization: The format to load its experts in.
        beta: Which divergence to minimize, as `summed_divergence` takes it.
    """

    teacher_model_name_or_path: str | None = None
    teacher_model_revision: str | None = None
    teacher_expert_quantization: ExpertFormat | None = None
    beta: float = 0.5

    def __post_init__(self) -> None:
        if self.teacher_model_name_or_path is None:
            raise ValueError("--task distill needs a teacher. Set teacher_model_name_or_path.")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"beta={self.beta} must be from 0, for the forward KL, to 1, for the reverse KL.")
        super().__post_init__()


class DistillTrainer(Trainer):
    """Transformers' Trainer, whose loss is the mean divergence from a `teacher` over the labelled tokens."""

    def __init__(self, *arguments: Any, teacher: nn.Module, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.teacher = teacher
        self.model_accepts_loss_kwargs = True  # so that an update's labels are counted, whatever the model's own loss
        self._heads, self._has_verified = (Head.of(self.model), Head.of(teacher)), False

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Return the batch's share of the update's mean divergence."""
        # Under this name the labels tell a prepared model that it may drop its padding, and ask for no cross-entropy.
        targets = functional.pad(inputs["labels"], (-1, 1), value=IGNORED)
        inputs = {key: value for key, value in inputs.items() if key != "labels"} | {"shift_labels": targets}
        is_learned, (student, teacher), verify = targets != IGNORED, self._heads, not self._has_verified
        vocabulary = self.model.config.get_text_config().vocab_size
        with self.accelerator.autocast():
            with torch.no_grad():
                taught = hidden_states(self.teacher, teacher, inputs, verify)[is_learned]
            hidden = hidden_states(model, student, inputs, verify)[is_learned]
            total = summed_divergence(student, hidden, teacher, taught, self.args.beta, vocabulary)
        self._has_verified = True
        loss = total / (len(hidden) if num_items_in_batch is None else num_items_in_batch)
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            loss = loss * self.accelerator.num_processes  # all ranks' labels were counted, yet gradients are averaged
        return (loss, {}) if return_outputs else loss

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Log the held-out loss under its own name too, so that no card takes it for a cross-entropy."""
        if "eval_loss" in logs:
            logs["eval_divergence"] = logs["eval_loss"]
        super().log(logs, *arguments, **options)


class JoinedForTeacher(JoinedPasses):
    """`JoinedPasses` for a run whose teacher must read each joined row too."""

    @staticmethod
    def obstacle(plan: ModelPlan, arguments: DistillArguments) -> str | None:
        """Return why the teacher cannot take many examples in one row, as a clause for the console, or None."""
        if not _is_moe(config := _teachers_config(arguments)):
            return "a dense teacher would need a mask of every pair of tokens"
        obstacle = unpadding_obstacle(prepare_moe(loading.empty_model(config)))
        return obstacle and f"the teacher must keep its examples in separate rows ({obstacle})"


def _teachers_config(arguments: DistillArguments) -> PreTrainedConfig:
    place: Any = arguments.teacher_model_name_or_path, arguments.teacher_model_revision
    return find_base(*place).config if is_adapter(*place) else loading.read_config(*place)


def _is_moe(config: PreTrainedConfig) -> bool:
    return bool(find_moe(loading.empty_model(config)))


def _check(arguments: DistillArguments, data: Data, config: PreTrainedConfig) -> None:
    name, teachers = str(arguments.teacher_model_name_or_path), _teachers_config(arguments)
    if arguments.n_gpu > 1:
        raise ValueError("--task distill cannot use DataParallel. Start it with `accelerate launch`, or on one GPU.")
    if arguments.teacher_expert_quantization and not _is_moe(teachers):
        raise ValueError(f"teacher_expert_quantization has no effect, since {name} is dense. Remove it.")
    if arguments.teacher_expert_quantization and hasattr(teachers, "quantization_config"):
        raise ValueError(f"teacher_expert_quantization has no effect, since {name} is quantized already. Remove it.")
    ours, theirs = (each.get_text_config().vocab_size for each in (config, teachers))
    way_out = "Choose a teacher with the student's vocabulary, or train on its answers with --task sft."
    if ours != theirs:
        raise ValueError(f"The teacher {name} predicts {theirs:,} tokens, and the student {ours:,}. {way_out}")
    if (tokenizer := load_result_tokenizer(name, arguments.teacher_model_revision)) is not None:
        students = data.tokenizer.get_vocab()
        numbered = set(students.values())
        for token, number in tokenizer.get_vocab().items():
            if number in numbered and students.get(token) != number:
                raise ValueError(
                    f"Token {number:,} is {token!r} to the teacher {name}, but not to the student. {way_out}"
                )


def _describe_teacher(arguments: DistillArguments) -> FrozenModel:
    config, format = _teachers_config(arguments), arguments.teacher_expert_quantization
    return FrozenModel("teacher", config, expert_format=format, can_be_offloaded=_is_moe(config))


def _load_teacher(setup: Setup) -> nn.Module:
    arguments = setup.arguments
    name, config = str(arguments.teacher_model_name_or_path), _teachers_config(arguments)
    options: dict[str, Any] = {"revision": arguments.teacher_model_revision}
    if arguments.device.type != "cpu":
        options["device_map"] = {"": arguments.device}
    elif setup.model.dtype == torch.float32 and not arguments.bf16:  # most CPUs are far slower in 16 bits
        options["dtype"] = torch.float32
    if arguments.teacher_expert_quantization:
        options["quantization_config"] = ExpertQuantizationConfig(arguments.teacher_expert_quantization)
    if setup.frozen_keep_gib is not None:
        options |= {"offload_experts": True, "keep_gib": setup.frozen_keep_gib}
    if _is_moe(config):
        teacher = load_moe(name, **options)
    elif is_adapter(name, arguments.teacher_model_revision):
        raise ValueError(f"The teacher {name} is an adapter on a dense model. Merge it into that, and name the result.")
    else:
        teacher = loading.load_weights(name, config, loading.auto_class(config), **options)
    return teacher.requires_grad_(False).eval()


def _trainer_options(setup: Setup) -> dict[str, Any]:
    teacher = _load_teacher(setup)
    return {"teacher": teacher, "data_collator": setup.data.ready(setup.model, teacher)}


TASK = Task(
    arguments=DistillArguments,
    trainer=DistillTrainer,
    trainer_options=_trainer_options,
    columns=LOSS_COLUMNS,
    results={"eval_loss": "divergence"},
    refused_keys=("label_smoothing_factor",),
    check=_check,
    can_be_sharded=False,
    reads_pictures=True,
    frozen_model=_describe_teacher,
    joined_passes=JoinedForTeacher,
)
