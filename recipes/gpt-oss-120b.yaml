# LoRA on gpt-oss-120b, on one GPU. Its experts stay in MXFP4, as published. Those that the GPU has no room for stream
# from the host's memory: `hf-moe doctor gpt-oss-120b` shows the plan for your machine.
#   hf-moe train recipes/gpt-oss-120b.yaml --dataset_name my_chats.jsonl
# To share the experts among 8 GPUs instead:
#   accelerate launch --config_file configs/accelerate/8gpu.yaml -m hf_moe train recipes/gpt-oss-120b.yaml \
#       --dataset_name my_chats.jsonl --expert_parallel_size 8 --gradient_accumulation_steps 4
recipe_version: 1

model_name_or_path: openai/gpt-oss-120b
use_peft: true
lora_r: 4
lora_alpha: 8

row_length: 2048 # of plain text; a chat keeps its own length
per_device_train_batch_size: 1
gradient_accumulation_steps: 32 # Streamed experts are copied for each pass, so a long update costs little more.
gradient_checkpointing: true
num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
save_steps: 50
output_dir: runs/gpt-oss-120b-lora
