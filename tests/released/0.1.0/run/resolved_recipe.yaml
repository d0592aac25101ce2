recipe_version: 1
model_name_or_path: dense
dataset_name: text.txt
max_length: 16
output_dir: run
max_steps: 4
save_steps: 2.0
use_cpu: true
moe:
  num_experts: 2
  top_k: 1
