"""Say what a key or a flag that does not exist may have meant."""

import dataclasses
import difflib
from collections.abc import Iterable

from hf_moe.config import MoEConfig

_MOE_FIELDS = {field.name for field in dataclasses.fields(MoEConfig)}
# What other tools, and earlier releases of Transformers, call our keys. By its letters alone, the nearest key to
# overwrite_output_dir is output_dir, and to torch_dtype it is torch_compile.
ELSEWHERE = {
    "activation_checkpointing": "grad_checkpointing grad_checkpoint use_gradient_checkpointing",
    "attn_implementation": "flash_attention flash_attn use_flash_attention_2",
    "chat_template_path": "chat_template",
    "dataset_config": "dataset_config_name subset",
    "dataset_name": "data data_files data_path dataset dataset_path datasets train_data train_file",
    "dataset_streaming": "streaming",
    "dataset_text_field": "text_column text_field",
    "dtype": "torch_dtype",
    "eval_dataset_name": "eval_data eval_dataset eval_file validation_file",
    "eval_strategy": "evaluation_strategy",
    "expert_parallel_size": "ep ep_size",
    "expert_quantization": "bnb_4bit_quant_type load_in_8bit quantization quantization_config",
    "gradient_accumulation_steps": "grad_accum",
    "hub_token": "push_to_hub_token token",
    "include_num_input_tokens_seen": "include_tokens_per_second",
    "learning_rate": "lr",
    "load_balancing_coef": "aux_loss_coef router_aux_loss_coef",
    "load_in_4bit": "qlora",
    "lora_modules_to_save": "modules_to_save",
    "lora_r": "lora_rank r",
    "lora_target_modules": "lora_target target_modules",
    "lora_target_parameters": "target_parameters",
    "lr_scheduler_type": "lr_scheduler scheduler",
    "max_eval_samples": "test_split_size val_set_size",
    "max_length": "block_size cutoff_len max_seq_len max_seq_length model_max_length seq_length sequence_len",
    "max_steps": "steps",
    "model_name_or_path": "base_model model model_id model_name",
    "model_revision": "revision",
    "num_experts": "experts num_local_experts",
    "num_train_epochs": "epochs num_epochs",
    "optim": "optimizer",
    "output_dir": "out output",
    "overwrite": "force overwrite_output_dir",
    "packing": "sample_packing",
    "per_device_eval_batch_size": "eval_batch_size per_gpu_eval_batch_size",
    "per_device_train_batch_size": "batch_size micro_batch_size per_gpu_train_batch_size train_batch_size",
    "resume_from_checkpoint": "resume",
    "top_k": "num_experts_per_tok",
    "train_sampling_strategy": "group_by_length",
    "use_cpu": "cpu no_cuda",
    "use_peft": "adapter lora peft use_lora",
    "warmup_steps": "warmup warmup_ratio",
    "z_loss_coef": "router_z_loss_coef",
}
_OURS = {theirs: ours for ours, names in ELSEWHERE.items() for theirs in names.split()}
# Keys of TRL and of earlier releases of Transformers that have no counterpart here, by the reason.
_WITHOUT_COUNTERPART = {
    "Only the assistant's turns of a chat are learned, always.": "assistant_only_loss",
    "Only the completion after a prompt is learned, always.": "completion_only_loss",
    "Quantized weights are expanded to the model's dtype.": "bnb_4bit_compute_dtype bnb_4bit_quant_storage",
    "load_in_4bit always quantizes the scales of linear layers too.": "use_bnb_nested_quant",
    "An adapter is always for a causal language model.": "lora_task_type",
    "DoRA cannot adapt the experts' stacked weights.": "use_dora",
    "The routers' loss needs no such switch. Its weight is load_balancing_coef.": "output_router_logits",
    "Weights are always saved as safetensors.": "save_safetensors",
    "Code that comes with a model is never run.": "trust_remote_code",
    "Data is tokenized on all cores, once, and then cached.": "dataset_num_proc preprocessing_num_workers",
    "Data is always read and tokenized by the run itself.": "dataset_kwargs",
    "Rows are shuffled unless train_sampling_strategy is sequential.": "shuffle_dataset",
    "An example is cut only at max_length, and keeps its start.": "truncation_mode",
    "Rows are laid out by packing and row_length alone.": "eval_packing packing_strategy",
    "The run handles padding by itself, and needs no token for it.": "pad_to_multiple_of pad_token padding_free",
    "The end of a turn is taken from the chat template.": "eos_token",
    "The loss is the cross-entropy, taken in chunks.": "loss_type",
    "The model is loaded by dtype, attn_implementation and model_revision.": "model_init_kwargs",
    "Use gradient_checkpointing to save the activations' memory.": "activation_offloading",
    "Distillation is on the data's own text, as with TRL's lmbda=0.": "lmbda seq_kd",
    "A prompt is never cut by itself.": "max_prompt_length",
    "The reference is the starting model.": "ref_model ref_model_mixup_alpha ref_model_sync_steps sync_ref_model",
    "The reference is computed as the run goes.": "precompute_ref_batch_size precompute_ref_log_probs",
    "Rollouts come from the training model itself, with no server.": "use_vllm vllm_mode",
    "No buffer needs to be hidden from DDP.": "ignore_bias_buffers",
}
_REASONS = {key: reason for reason, keys in _WITHOUT_COUNTERPART.items() for key in keys.split()}


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that says what `word` may stand for among the `known` keys or flags, or "" if nothing."""
    spellings = {_plain(name): name for name in known}
    plain = _plain(word)
    if plain in _REASONS:
        return f" {_REASONS[plain]} Remove it."
    if plain not in spellings and (field := _OURS.get(plain, plain)) in _MOE_FIELDS - spellings.keys():
        return f" Indent it under `moe:`, as {field}." if "output_dir" in spellings else ""
    meant = {name: name for name in spellings} | {name: ours for name, ours in _OURS.items() if ours in spellings}
    near = difflib.get_close_matches(plain, meant, n=1, cutoff=0.8)
    return "".join(f" Did you mean {spellings[meant[name]]}?" for name in near)


def _plain(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")
