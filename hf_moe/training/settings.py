"""The recipe keys that are ours. The others are the fields of MoEConfig and of TrainingArguments."""

from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from hf_moe.config import check_integer, check_number


def _setting(meaning: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class ModelSettings:
    """model"""

    model_name_or_path: str = _setting("a dense model to convert, or an MoE to train on: a Hub id or a folder", MISSING)
    model_revision: str | None = _setting("the model's branch, tag or commit on the Hub")
    dtype: Literal["float32", "bfloat16", "float16"] = _setting(
        "of the weights; small updates round away in 16 bits", "float32"
    )
    attn_implementation: str | None = _setting("Transformers' attention, such as sdpa or flash_attention_2")
    chat_template_path: str | None = _setting("a Jinja file, or a model whose chat template to use")


@dataclass(frozen=True)
class DataSettings:
    """data"""

    dataset_name: str = _setting("a file, a folder or a Hub id", MISSING)
    dataset_config: str | None = _setting("which part of a Hub data set")
    dataset_train_split: str = _setting("the split to train on", "train")
    dataset_test_split: str | None = _setting("the split to evaluate on; by default validation, else test")
    eval_dataset_name: str | None = _setting("other data to evaluate on")
    dataset_text_field: str | None = _setting("the column of text or of chat messages")
    dataset_prompt_field: str | None = _setting("the column of prompts")
    dataset_completion_field: str | None = _setting("the column of completions")
    dataset_encoding: str | None = _setting("of files that are not Unicode, such as cp1252")
    dataset_streaming: bool = _setting("read while training, and store nothing; needs max_steps", False)
    max_length: int | None = _setting("tokens in a row; by default 1024, or the model's limit if that is less")
    packing: bool | None = _setting("let examples share a row; by default only plain text does")
    max_eval_samples: int = _setting("the most rows to evaluate on", 256)

    def __post_init__(self) -> None:
        check_integer("max_eval_samples", self.max_eval_samples, 1)
        if self.max_length is not None:
            check_integer("max_length", self.max_length, 2)
        if self.dataset_text_field and (self.dataset_prompt_field or self.dataset_completion_field):
            raise ValueError("set dataset_text_field, or dataset_prompt_field and dataset_completion_field; not both.")
        try:
            "a".encode(self.dataset_encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown dataset_encoding {self.dataset_encoding!r}. Try cp1252 or shift_jis.") from None


@dataclass(frozen=True)
class ParallelSettings:
    """expert parallelism"""

    expert_parallel_size: int = _setting("how many ranks share the experts between them", 1)
    schedule_group_size: int | None = _setting("exchange tokens in groups of this many ranks, overlapped with compute")
    shadow_experts: bool = _setting("copy a busy expert to every rank when that is cheaper than sending tokens", False)


@dataclass(frozen=True)
class RunSettings:
    """run"""

    output_dir: str = _setting("where the model, its checkpoints and its logs go", MISSING)
    overwrite: bool = _setting("replace the model and the checkpoints in output_dir", False)
    resume_from_checkpoint: bool | str | None = _setting("a checkpoint, or true for the last one in output_dir")
    router_learning_rate: float | None = _setting("a learning rate for the routers alone")
    save_trained_only: bool = _setting("leave the dense model's unchanged weights out of the finished model", False)
    card_note: str | None = _setting("a paragraph for the model card")
    push_to_hub: bool = _setting("upload the finished model, its tokenizer and its card", False)
    hub_model_id: str | None = _setting("the repository to upload to; by default named after output_dir")
    hub_private_repo: bool | None = _setting("make a new repository private")
    hub_revision: str | None = _setting("the branch to upload to")
    hub_token: str | None = _setting("by default the token of `hf auth login`, or HF_TOKEN")

    def __post_init__(self) -> None:
        if self.router_learning_rate is not None:
            check_number("router_learning_rate", self.router_learning_rate)


GROUPS = {"model": ModelSettings, "data": DataSettings, "parallel": ParallelSettings, "run": RunSettings}
