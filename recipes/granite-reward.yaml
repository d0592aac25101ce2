# A reward model from Granite 3.1 1B-A400M: LoRA and a new head. To go on from the `granite` recipe, add
# --model_name_or_path runs/granite-lora.
#   hf-moe train recipes/granite-reward.yaml --dataset_name my_pairs.jsonl
recipe_version: 1

task: reward
model_name_or_path: ibm-granite/granite-3.1-1b-a400m-instruct
model_revision: 0da7a48b0276d500ce5922fd2b33944091fc6c09
use_peft: true

per_device_train_batch_size: 4
num_train_epochs: 1
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.1
output_dir: runs/granite-reward
