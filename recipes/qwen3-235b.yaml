# QLoRA on Qwen3-235B-A22B, on one large GPU. Its experts are quantized to 4 bits as they load, and those that the GPU
# has no room for stream from the host's memory: `hf-moe doctor qwen3-235b` shows the plan for your machine.
#   hf-moe train recipes/qwen3-235b.yaml --dataset_name my_chats.jsonl
# To share the experts among 8 GPUs instead:
#   accelerate launch --config_file configs/accelerate/8gpu.yaml -m hf_moe train recipes/qwen3-235b.yaml \
#       --dataset_name my_chats.jsonl --expert_parallel_size 8 --gradient_accumulation_steps 4
recipe_version: 1

model_name_or_path: Qwen/Qwen3-235B-A22B
use_peft: true
lora_r: 4
lora_alpha: 8
expert_quantization: nf4

row_length: 2048 # of plain text; a chat keeps its own length
per_device_train_batch_size: 1
gradient_accumulation_steps: 32 # Streamed experts are copied for each pass, so a long update costs little more.
gradient_checkpointing: true
num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
save_steps: 50
output_dir: runs/qwen3-235b-lora
