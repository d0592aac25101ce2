# Heal a pruned MoE: an adapter and the routers learn to predict what the original does.
# `hf-moe prune` prints the whole command, with its own models and the name that their routers have. For Granite:
#   hf-moe prune ibm-granite/granite-3.1-1b-a400m-instruct my_chats.jsonl smaller --keep 0.5
#   hf-moe train recipes/heal.yaml --dataset_name my_chats.jsonl
recipe_version: 1

task: distill
model_name_or_path: smaller
teacher_model_name_or_path: ibm-granite/granite-3.1-1b-a400m-instruct
beta: 0  # the KL divergence from the original, which is what `hf-moe prune` prints

use_peft: true
lora_r: 16
lora_alpha: 32
lora_modules_to_save: block_sparse_moe.router
moe:
  load_balancing_coef: 0  # The experts were chosen for this data, and an even load is no goal.

per_device_train_batch_size: 1  # Little data goes furthest in many small updates. Raise it for millions of tokens.
num_train_epochs: 1
learning_rate: 5e-4
router_learning_rate: 5e-5
lr_scheduler_type: cosine
warmup_steps: 0.05
output_dir: runs/healed
