"""The recipe keys that are ours. The others are the fields of MoEConfig and of TrainingArguments."""

from dataclasses import MISSING, dataclass
from typing import Literal

from hf_moe.config import check_number
from hf_moe.data.settings import DataSettings, setting


@dataclass(frozen=True)
class ModelSettings:
    """model"""

    model_name_or_path: str = setting("a dense model to convert, or an MoE to train on: a Hub id or a folder", MISSING)
    model_revision: str | None = setting("the model's branch, tag or commit on the Hub")
    dtype: Literal["float32", "bfloat16", "float16"] = setting(
        "of the weights; small updates round away in 16 bits", "float32"
    )
    attn_implementation: str | None = setting("Transformers' attention, such as sdpa or flash_attention_2")
    chat_template_path: str | None = setting("a Jinja file, or a model whose chat template to use")


@dataclass(frozen=True)
class ParallelSettings:
    """expert parallelism"""

    expert_parallel_size: int = setting("how many ranks share the experts between them", 1)
    schedule_group_size: int | None = setting("exchange tokens in groups of this many ranks, overlapped with compute")
    shadow_experts: bool = setting("copy a busy expert to every rank when that is cheaper than sending tokens", False)


@dataclass(frozen=True)
class RunSettings:
    """run"""

    output_dir: str = setting("where the model, its checkpoints and its logs go", MISSING)
    overwrite: bool = setting("replace the model and the checkpoints in output_dir", False)
    resume_from_checkpoint: bool | str | None = setting("a checkpoint, or true for the last one in output_dir")
    allow_new_data: bool = setting("resume though the data has changed since the checkpoint", False)
    dry_run: bool = setting("show the model's size and some examples, and stop before training", False)
    router_learning_rate: float | None = setting("a learning rate for the routers alone")
    save_trained_only: bool = setting("leave the dense model's unchanged weights out of the finished model", False)
    card_note: str | None = setting("a paragraph for the model card")
    push_to_hub: bool = setting("upload the finished model, its tokenizer and its card", False)
    hub_model_id: str | None = setting("the repository to upload to; by default named after output_dir")
    hub_private_repo: bool | None = setting("make a new repository private")
    hub_revision: str | None = setting("the branch to upload to")
    hub_token: str | None = setting("by default the token of `hf auth login`, or HF_TOKEN")

    def __post_init__(self) -> None:
        if self.router_learning_rate is not None:
            check_number("router_learning_rate", self.router_learning_rate)


GROUPS = {"model": ModelSettings, "data": DataSettings, "parallel": ParallelSettings, "run": RunSettings}
