"""The recipe keys that are ours, in groups. The others are the fields of MoEConfig and of the task's config class.

A group's docstring is its part of `hf-moe train --help`. This module imports no large library, so that help is quick.
"""

import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from hf_moe.data.settings import DataSettings
from hf_moe.validation import Count, Fraction, NonNegative, Positive, settings_class

Names = Sequence[str] | str | None
ExpertFormat = Literal["nf4", "mxfp4", "nvfp4", "int4", "int4_g128", "fp8", "fp8_channel"]
TaskName = Literal["sft", "dpo", "kto", "grpo", "distill", "reward"]


@settings_class
class ModelSettings:
    """Model.

    Attributes:
        model_name_or_path: A dense model to convert, an MoE to train, or an adapter to go on from: a Hub id or a
            folder.
        model_revision: The model's branch, tag or commit on the Hub.
        dtype: The dtype of the weights. By default it is float32, since small updates round away in 16 bits, and
            the checkpoint's own with use_peft.
        attn_implementation: Transformers' attention, such as sdpa or flash_attention_2.
        compile: Compile each decoder block, and launch CUDA graphs where shapes repeat: true, false, or auto for a
            GPU run that would otherwise take more than a few minutes.
        offload_experts: Keep frozen experts in the host's memory, and stream them to the GPU: true for all, false for
            none, or auto for as many as makes the run fit and be fastest.
        max_pass_tokens: The most tokens that are joined in one pass. By default as many as the device holds; 0 takes
            each micro-batch by itself.
        chat_template_path: A Jinja file, or a model whose chat template to use.
        train_vision_tower: Train the vision tower and its projector too, or with use_peft adapt them.
    """

    model_name_or_path: str
    model_revision: str | None = None
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = None
    attn_implementation: str | None = None
    compile: bool | Literal["auto"] = "auto"
    offload_experts: bool | Literal["auto"] = "auto"
    max_pass_tokens: Annotated[int, Field(ge=0), "an integer of at least 0"] | None = None
    chat_template_path: str | None = None
    train_vision_tower: bool = False


@settings_class
class AdapterSettings:
    """LoRA.

    Attributes:
        use_peft: Train a LoRA adapter, and leave the model as it is.
        lora_r: The adapter's rank.
        lora_alpha: The adapter's output is scaled by lora_alpha / lora_r.
        lora_dropout: Dropout on the adapter's input. Only for an adapter that leaves out the experts.
        use_rslora: Scale by lora_alpha over the square root of lora_r.
        lora_target_modules: The layers to adapt. By default they are the linear layers of attention and other mixers,
            of shared experts and of dense MLPs.
        lora_target_parameters: The stacked weights to adapt; by default the experts'.
        lora_modules_to_save: Modules to train in full, and to save with the adapter.
        expert_quantization: Quantize the frozen experts in this format.
        load_in_4bit: Quantize the experts, and with bitsandbytes the other linear layers too.
    """

    use_peft: bool = False
    lora_r: Count = 16
    lora_alpha: Positive = 32
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    lora_target_modules: Names = None
    lora_target_parameters: Names = None
    lora_modules_to_save: Names = None
    expert_quantization: ExpertFormat | None = None
    load_in_4bit: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if not self.use_peft and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} applies only where an adapter is trained. Set use_peft, or remove it.")
        if self.load_in_4bit and (format := self.expert_quantization) in ("fp8", "fp8_channel"):
            raise ValueError(
                f"load_in_4bit asks for experts in 4 bits, and expert_quantization={format} for 8. Keep one."
            )
        if isinstance(self.lora_target_modules, str):
            try:
                re.compile(self.lora_target_modules)
            except re.error as error:
                raise ValueError(
                    f"lora_target_modules={self.lora_target_modules!r} is not a regular expression ({error}). "
                    "Mend it, or list names such as q_proj v_proj."
                ) from None


@settings_class
class ParallelSettings:
    """Expert parallelism.

    Attributes:
        expert_parallel_size: How many ranks share the experts between them.
        schedule_group_size: Exchange tokens in groups of this many ranks, overlapped with compute.
        shadow_experts: Copy a busy expert to every rank when that is cheaper than sending tokens.
    """

    expert_parallel_size: Count = 1
    schedule_group_size: Count | None = None
    shadow_experts: bool = False

    def __post_init__(self) -> None:
        for key in ("shadow_experts", "schedule_group_size"):
            if getattr(self, key) and self.expert_parallel_size == 1:
                raise ValueError(f"{key} has no effect while expert_parallel_size is 1. Raise that, or remove {key}.")


@settings_class
class RunSettings:
    """Run.

    Attributes:
        output_dir: Where the model, its checkpoints and its logs go.
        task: What to train for. sft is supervised fine-tuning, on text, completions or chats. dpo learns from chosen
            and rejected answers, kto from answers with a label, and grpo from --reward_funcs; these take the keys of
            TRL's configs. distill learns from --teacher_model_name_or_path. reward trains a reward model on the
            data of dpo.
        overwrite: Replace the model and the checkpoints in output_dir.
        resume_from_checkpoint: A checkpoint, or true for the last one in output_dir.
        allow_new_data: Resume though the data has changed since the checkpoint.
        dry_run: Show the model's size and some examples, and stop before training.
        router_learning_rate: A learning rate for the routers alone.
        save_trained_only: Leave the dense model's unchanged weights out of the finished model.
        card_note: A paragraph for the model card.
        push_to_hub: Upload the finished model, its tokenizer and its card.
        hub_model_id: The repository to upload to; by default named after output_dir.
        hub_private_repo: Make a new repository private.
        hub_revision: The branch to upload to.
        hub_token: The token to upload with; by default that of `hf auth login`, or HF_TOKEN.
    """

    output_dir: str
    task: TaskName = "sft"
    overwrite: bool = False
    resume_from_checkpoint: bool | str | None = None
    allow_new_data: bool = False
    dry_run: bool = False
    router_learning_rate: NonNegative | None = None
    save_trained_only: bool = False
    card_note: str | None = None
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_private_repo: bool | None = None
    hub_revision: str | None = None
    hub_token: str | None = None

    def __post_init__(self) -> None:
        if self.overwrite and self.resume_from_checkpoint:
            raise ValueError("overwrite removes the checkpoints that resume_from_checkpoint needs. Choose one.")

    @property
    def repo_id(self) -> str:
        """The repository that `push_to_hub` uploads to."""
        return self.hub_model_id or Path(self.output_dir).expanduser().resolve().name


GROUPS = {
    "model": ModelSettings,
    "adapter": AdapterSettings,
    "data": DataSettings,
    "parallel": ParallelSettings,
    "run": RunSettings,
}
