# QLoRA on Qwen3-VL-30B-A3B, on chats with pictures. Its experts are quantized to 4 bits as they load, and its vision
# tower stays as it is. The same keys serve Qwen3.5 and Gemma 4: name one with --model_name_or_path.
#   hf-moe train recipes/qwen3-vl-30b.yaml --dataset_name my_picture_chats.jsonl
recipe_version: 1

model_name_or_path: Qwen/Qwen3-VL-30B-A3B-Instruct
use_peft: true
lora_r: 4
lora_alpha: 8
expert_quantization: nf4

max_image_pixels: 1048576 # about 1,000 tokens. A phone's photo would otherwise take 12,000
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
gradient_checkpointing: true
num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
save_steps: 100
output_dir: runs/qwen3-vl-30b-lora
